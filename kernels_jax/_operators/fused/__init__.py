"""The fused GPU product: its JAX primitive, its profile compiler and its Mosaic GPU kernel."""
