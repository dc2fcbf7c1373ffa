"""Text in and out: tokenizers, chat templates, and a model's own way of answering."""
