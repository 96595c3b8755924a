"""Each objective as an operator and a solver."""
