"""Variable selection: the derivative penalty proposes sets, and a local search settles them."""
