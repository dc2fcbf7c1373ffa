"""Quantizes a whole model against its own activations, to fit a size."""
