"""Writes quantized models for other programs."""
