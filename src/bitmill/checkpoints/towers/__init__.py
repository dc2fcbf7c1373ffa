"""Finds a model's vision tower, and reads it from any format."""
