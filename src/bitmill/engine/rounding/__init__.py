"""What a float model gets by default: rounding that is guided by one pass over a short built-in text."""
