"""A model's files as settings and named tensors, whatever their format; rounded, saved and cached."""
