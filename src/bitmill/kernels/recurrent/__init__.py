"""Steps that carry a state from each token of a sequence to the next. Each token must pass through them once."""
