"""Kernels that choose codes and scales."""
