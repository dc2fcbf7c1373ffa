"""Matrix products: the packed layouts, the three kernels, and the loops around them."""
