"""Models for hosts of ONNX Runtime that have no Python."""
