"""Language models: loading, the decoder, and generating text."""
