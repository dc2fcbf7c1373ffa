"""Model files: bytes in, arrays and `Quantized` out."""
