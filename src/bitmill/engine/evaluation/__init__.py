"""How good a model is: its perplexity, and its divergence from a reference."""
