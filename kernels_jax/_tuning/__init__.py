"""Paths, validation and kernel learning, on top of the public fits."""
