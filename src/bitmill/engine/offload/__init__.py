"""Expert offloading: a mixture that is larger than its memory reads experts from disk as they are needed."""
