"""Linear and proximal solvers. They see operators, never kernels."""
