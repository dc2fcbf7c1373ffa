"""ONNX files, and the weights of their two quantized operators."""
