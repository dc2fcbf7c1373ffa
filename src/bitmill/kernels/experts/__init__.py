"""Routing, and mixtures of experts."""
