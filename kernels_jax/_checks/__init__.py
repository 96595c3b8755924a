"""Input validation, and the one way to raise from traced code."""
