"""The folder that `bitmill quantize` writes."""
