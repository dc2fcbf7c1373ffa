"""Images in prompts: from their pixels, through the vision tower, to rows of the language model."""
