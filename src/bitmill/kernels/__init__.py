"""Packed layouts, and the kernels that read them. No instruction set is named here."""
