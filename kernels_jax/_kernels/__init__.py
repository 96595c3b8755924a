"""Kernels: functions of a pair of points, and their tiles."""
