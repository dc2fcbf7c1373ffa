"""A model as typed operations on rows, and their lowering to native steps."""
