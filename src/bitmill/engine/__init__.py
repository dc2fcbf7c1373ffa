"""Runs a model: batches, pages, the scheduler, sampling, speculation, and `Model`."""
