"""bitmill's layers inside PyTorch modules. `import bitmill` does not import this, or PyTorch."""

from bitmill.torch.swap import quantize_

__all__ = ["quantize_"]
