"""Changes of basis that leave a model's logits as they are, and its weights evenly sized.

An RMS norm without weights commutes with any rotation R. So, once each norm's weights are folded into
the matrices after it, the residual stream can be h R throughout: matrices that read it become W R,
and those that write it R' W. Outliers are spread over all columns, and weights come out near Gaussian.
"""

from itertools import chain

import numpy as np

from bitmill.calibration.structure import Residual, last_norm, residuals
from bitmill.checkpoints.checkpoint import layer_of
from bitmill.formats.lazy import LazyTensors
from bitmill.graph.operations import Attention, Experts, Glu, Linear, RmsNorm
from bitmill.graph.recording import Graph
from bitmill.quant.floats import Floats

Tensors = dict[str, Floats]

_LARGEST_RESCALING = 16


class Rotated:
    """A float checkpoint in the new basis. Each part is read when it is asked for."""

    def __init__(self, graph: Graph, tensors: LazyTensors, seed: int) -> None:
        self.graph = graph
        self.layers = [list(residuals(graph, stage)) for stage in graph.layer_stages]
        self.last_norm = last_norm(graph)
        self._tensors = tensors
        random = np.random.default_rng(seed)
        self._stream = _orthogonal(random, graph.hidden_size)
        head_sizes = sorted({attention.heads.size for attention in graph.all_of(Attention)})
        self._values = {size: _orthogonal(random, size) for size in head_sizes}

    def embedding(self) -> Floats:
        return self._read(self.graph.embedding.table) @ self._stream

    def output(self) -> Tensors:
        """A tied head cannot take the last norm's weights, so they become a matrix before it."""
        head = self.graph.head.weights
        reading = self._read(self.last_norm.weights)[:, None] * self._stream
        tensors = {self.last_norm.weights: np.ones(len(reading), np.float32)}
        if f"{head}_bias" in self._tensors:
            tensors[f"{head}_bias"] = self._read(f"{head}_bias")
        if self.graph.is_tied:
            return tensors | {"before_head": self._stream.T @ reading}
        return tensors | {head: self._read(head) @ reading}

    def layer(self, layer: int) -> Tensors:
        own = {name: self._read(name) for name in self._tensors if layer_of(name) == str(layer)}
        for residual in self.layers[layer]:
            match residual.writer:
                case Experts(activation=activation) as experts:
                    gate, up, down = experts.projections
                    self._rotate_stream(own, residual, [gate, up], down)
                    if activation.is_linear_in_up:
                        _scale_rows(own, up, _even_out(own[down], (-2,)))
                case Linear() as writer:
                    self._rotate_dense(own, residual, writer)
        return own

    def _rotate_dense(self, own: Tensors, residual: Residual, writer: Linear) -> None:
        """Goes back from the writer, as far as the operations let a rotation or a scale through."""
        name = writer.weights
        mixer = residual.maker_of(writer.inputs[0])
        passes_scales = True
        if isinstance(mixer, RmsNorm) and mixer.group is None:
            own[name] *= _take_norm(own, mixer.weights)
            mixer = residual.maker_of(mixer.inputs[0])
            passes_scales = False
        self._rotate_stream(own, residual, [], name)
        # Attention only averages each head's values, and a gate only multiplies its `up`.
        source = residual.maker_of(mixer.inputs[-1]) if isinstance(mixer, Attention | Glu) else None
        match mixer, source:
            case Attention(heads=heads), Linear(weights=v):
                self._rotate_values(own, v, name, heads.size)
                if passes_scales:
                    by_head = own[name].reshape(-1, heads.kv_heads, heads.queries // heads.kv_heads, heads.size)
                    _scale_rows(own, v, _even_out(by_head, (0, 2)).ravel())
            case Glu(activation=activation), Linear(weights=up) if passes_scales and activation.is_linear_in_up:
                _scale_rows(own, up, _even_out(own[name], (-2,)))

    def _rotate_stream(self, own: Tensors, residual: Residual, other_readers: list[str], writer: str) -> None:
        reading = _take_norm(own, residual.norm.weights)[:, None] * self._stream
        for name in chain((reader.weights for reader in residual.readers), other_readers):
            own[name] = own[name] @ reading
        own[writer] = self._stream.T @ own[writer]
        if f"{writer}_bias" in own:
            own[f"{writer}_bias"] = own[f"{writer}_bias"] @ self._stream

    def _rotate_values(self, own: Tensors, v: str, writer: str, head_size: int) -> None:
        rotation = self._values[head_size]
        own[v] = (rotation.T @ own[v].reshape(-1, head_size, self.graph.hidden_size)).reshape(own[v].shape)
        for name in {writer, f"{v}_bias"} & own.keys():
            own[name] = (own[name].reshape(-1, head_size) @ rotation).reshape(own[name].shape)

    def _read(self, name: str) -> Floats:
        return np.array(self._tensors[name](), np.float32, order="C")


def _orthogonal(random: np.random.Generator, size: int) -> Floats:
    return np.linalg.qr(random.standard_normal((size, size)))[0].astype(np.float32)


def _take_norm(own: Tensors, name: str) -> Floats:
    weights = own[name]
    own[name] = np.ones_like(own[name])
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
