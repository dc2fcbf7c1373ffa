"""Runs a model: batches of sequences, their pages, sampling, and `Model`."""
