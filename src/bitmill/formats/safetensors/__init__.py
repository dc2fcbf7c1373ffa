"""safetensors checkpoints, quantized ones included."""
