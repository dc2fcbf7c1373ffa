"""RoPE, the pages of the KV cache, and attention over them."""
