"""Each API, as a translation to a `Job` and back."""
