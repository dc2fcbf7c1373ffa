"""Quantized weights, as NumPy arrays."""
