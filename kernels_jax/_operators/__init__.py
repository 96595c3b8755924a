"""Products with kernel matrices, all through one tile loop."""
