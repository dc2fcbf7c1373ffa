"""The public operations: validate, choose a kernel, run."""
