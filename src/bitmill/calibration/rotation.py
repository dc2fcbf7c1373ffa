"""Changes of basis that leave a model's logits as they are, and its weights evenly sized.

An RMS norm without weights commutes with any rotation R. So, once each norm's weights are folded into
the matrices after it, the residual stream can be h R throughout: matrices that read it become W R,
and those that write it R' W. Outliers are spread over all columns, and weights come out near Gaussian.
"""

import numpy as np

from bitmill.llm.checkpoint import Checkpoint, layer_of
from bitmill.llm.config import Config
from bitmill.quant.floats import Floats

Tensors = dict[str, Floats]

_LARGEST_RESCALING = 16


class Rotated:
    """A float checkpoint in the new basis. Each part is read when it is asked for."""

    def __init__(self, source: Checkpoint, config: Config, seed: int) -> None:
        self.source, self.config, random = source, config, np.random.default_rng(seed)
        self._stream, self._values = (_orthogonal(random, size) for size in (config.width, config.head_size))

    def embedding(self) -> Floats:
        return self._read("embedding") @ self._stream

    def output(self) -> Tensors:
        """A tied head cannot take the last norm's weights, so they become a matrix before it."""
        last = self._read("norm")[:, None] * self._stream
        tensors = {"norm": np.ones(len(last), np.float32)}
        if "head_bias" in self.source.tensors and not self.source.is_tied:
            tensors["head_bias"] = self._read("head_bias")
        return tensors | (
            {"before_head": self._stream.T @ last} if self.source.is_tied else {"head": self._read("head") @ last}
        )

    def layer(self, layer: int) -> Tensors:
        """Its tensors, without the layer's number in their names."""
        own = {name.partition(".")[2]: self._read(name) for name in self.source.tensors if layer_of(name) == str(layer)}
        gate, up, down = (f"{'experts.' * ('router' in own)}{name}" for name in ("gate", "up", "down"))
        self._rotate_block(own, "attention", ["q", "k", "v"], "o")
        self._rotate_block(own, "mlp", [gate, up, *(["router"] if "router" in own else [])], down)
        architecture = self.config.architecture
        if not self.config.clip:
            self._rotate_values(own)
        # These move a scale from one matrix to another, so all between them must be linear.
        if not architecture.sub_norms and not self.config.clip:
            by_head = own["o"].reshape(-1, self.config.kv_heads, self._queries_per_head, self.config.head_size)
            _scale_rows(own, "v", _even_out(by_head, (0, 2)).ravel())
        if not architecture.sub_norms and not architecture.clamped_swiglu:
            _scale_rows(own, up, _even_out(own[down], (-2,)))
        return own

    def _rotate_block(self, own: Tensors, block: str, readers: list[str], writer: str) -> None:
        reading = _take_norm(own, f"{block}_norm")[:, None] * self._stream
        for name in readers:
            own[name] = own[name] @ reading
        if f"{block}_sub_norm" in own:
            own[writer] *= _take_norm(own, f"{block}_sub_norm")
        own[writer] = self._stream.T @ own[writer]
        if f"{writer}_bias" in own:
            own[f"{writer}_bias"] = own[f"{writer}_bias"] @ self._stream

    def _rotate_values(self, own: Tensors) -> None:
        """Attention only averages each head's values, so they may be in any basis."""
        size, width = self.config.head_size, self.config.width
        own["v"] = (self._values.T @ own["v"].reshape(-1, size, width)).reshape(-1, width)
        for name in {"o", "v_bias"} & own.keys():
            own[name] = (own[name].reshape(-1, size) @ self._values).reshape(own[name].shape)

    @property
    def _queries_per_head(self) -> int:
        return self.config.heads // self.config.kv_heads

    def _read(self, name: str) -> Floats:
        return np.array(self.source.tensors[name](), np.float32, order="C")


def _orthogonal(random: np.random.Generator, size: int) -> Floats:
    return np.linalg.qr(random.standard_normal((size, size)))[0].astype(np.float32)


def _take_norm(own: Tensors, name: str) -> Floats:
    weights, own[name] = own[name], np.ones_like(own[name])
    return weights


def _even_out(weights: Floats, axes: tuple[int, ...]) -> Floats:
    """Divides the weights by their size over `axes`, relative to the mean, and returns those sizes."""
    squares = np.square(weights).mean(axes, keepdims=True) + np.finfo(np.float32).tiny
    sizes: Floats = np.sqrt(squares / squares.mean()).clip(1 / _LARGEST_RESCALING, _LARGEST_RESCALING)
    weights /= sizes
    return sizes.squeeze(axes)


def _scale_rows(own: Tensors, name: str, factors: Floats) -> None:
    own[name] *= factors[..., None]
    if f"{name}_bias" in own:
        own[f"{name}_bias"] *= factors
