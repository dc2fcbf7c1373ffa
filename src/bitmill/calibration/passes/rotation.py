"""Changes of basis that leave a model's logits as they are, and its weights evenly sized.

An RMS norm without weights commutes with any rotation R. So, once each norm's weights are folded into
the matrices after it, the residual stream can be h R throughout: matrices that read it become W R,
and those that write it R' W. Outliers are spread over all columns, and weights come out near Gaussian.

That fails if anything else meets the stream, such as a norm with weights on a block's output. Then it stays as it is.

This is the computational invariance of QuaRot (arXiv:2404.00456), as spcl/QuaRot describes it.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill.calibration.float_model.matrices import Tensors
from bitmill.calibration.float_model.structure import Structure
from bitmill.calibration.grids.hadamard import NO_HADAMARD, OnlineHadamard, Rotation, hadamard_for, orthogonal
from bitmill.checkpoints.checkpoint import Checkpoint, is_table, layer_of
from bitmill.checkpoints.towers.checkpoint import TowerCheckpoint
from bitmill.graph.operations import Add, Attention, Experts, Glu, MatMul, Operation, RmsNorm, Rows
from bitmill.models.edits import floats_of
from bitmill.quant.floats import Floats

_LARGEST_RESCALING = 16
_LARGEST_UNTIED_SHARE = 0.1  # Of all weights. A larger second copy of the embedding takes too much of the budget.


class Rotated:
    """A float checkpoint in the new basis. Each part is read when it is asked for."""

    def __init__(self, source: Checkpoint, seed: int, *, must_fold: bool = False) -> None:
        """With `must_fold`, the model keeps its graph, but for a head that may be untied."""
        self.must_fold = must_fold
        self._tensors = source.tensors
        self.tables = {name: read for name, read in source.tensors.items() if is_table(name)}
        self.graph = source.graph()
        self.rotates_residual = _can_rotate_residual(Structure(self.graph))
        if self.rotates_residual and self.graph.is_tied:  # Its head cannot take the last norm's weights.
            if not must_fold:
                self._tensors = source.tensors | {"before_head": lambda: np.eye(self.graph.hidden_size)}
            elif self.graph.vocabulary * self.graph.hidden_size <= _LARGEST_UNTIED_SHARE * source.float_weights:
                self._tensors = source.tensors | {"head": source.tensors["embedding"]}
            else:
                self.rotates_residual = False
            self.graph = replace(source, tensors=self._tensors).graph()
        self.structure = Structure(self.graph)
        self._streams = (
            {each.inputs[0] for each in self._sums()} | set(self.graph.streams) if self.rotates_residual else set()
        )
        random = np.random.default_rng(seed)
        self._stream = Rotation(random, self.graph.hidden_size)
        head_sizes = sorted({attention.heads.value_size for attention in self.graph.all_of(Attention)})
        self._values = {size: orthogonal(random, size) for size in head_sizes}

    def embedding(self) -> Floats:
        table = self._read(self.graph.embedding.table)
        return self._stream.of_rows(table) if self.rotates_residual else table

    def head(self) -> Floats:
        if self.graph.is_tied:
            return self.embedding()
        head = self._read("head")
        return self._stream.of_rows(head * self._read("norm")) if self.rotates_residual else head

    def outside(self) -> Tensors:
        """Returns all that is in no layer, but for the embedding, the head and tables."""
        names = (name for name in self._tensors if not layer_of(name).isdecimal() and name not in ("embedding", "head"))
        own = {name: self._read(name) for name in names if not is_table(name)}
        if self.rotates_residual:
            norm = np.diag(_take_norm(own, "norm"))
            own |= {"before_head": self._stream.of_columns(self._stream.of_rows(norm))} if self.graph.is_tied else {}
        return own

    def layer(self, layer: int) -> Tensors:
        own = {name: self._read(name) for name in self._tensors if layer_of(name) == str(layer) and not is_table(name)}
        for block in self.structure.layers[layer]:
            for operation in block.operations:
                if self._streams.intersection(operation.inputs):
                    self._rotate_residual(own, operation)
            for operation in block.operations:
                if isinstance(operation, MatMul):
                    self._balance(own, operation)
                elif isinstance(operation, Experts) and operation.is_gated and operation.activation.is_linear_in_up:
                    _, up, down = operation.projections
                    _scale_rows(own, up, _even_out(own[down], (-2,)))
        return own

    def tower(self, source: TowerCheckpoint) -> TowerCheckpoint:
        """A vision tower's last matrices write the residual stream too."""

        def rotated(name: str) -> Floats:
            floats = floats_of(source.tensors[name]())
            return self._stream.of_rows(floats) if name.endswith("_bias") else self._stream.of_columns(floats)

        names = {name + suffix for name in source.tower.output_matrices for suffix in ("", "_bias")}
        changed = {name: partial(rotated, name) for name in names & source.tensors.keys() if self.rotates_residual}
        return replace(source, tensors=source.tensors | changed)

    def hadamard_of(self, rows: Rows, columns: int) -> OnlineHadamard:
        """Returns the online Hadamard transform for matrices that read these rows.

        Those that a rotation has evened out need none.
        """
        maker = self.structure.makers[rows]
        is_even = isinstance(maker, Attention) or (isinstance(maker, RmsNorm) and maker.inputs[0] in self._streams)
        return NO_HADAMARD if is_even else self.hadamard_of_width(columns)

    def hadamard_of_width(self, columns: int) -> OnlineHadamard:
        return NO_HADAMARD if self.must_fold else hadamard_for(columns)

    def _sums(self) -> list[Add]:
        return [block.last_sum for layer in self.structure.layers for block in layer if block.last_sum]

    def _rotate_residual(self, own: Tensors, operation: Operation) -> None:
        if isinstance(operation, RmsNorm):
            norm = _take_norm(own, str(operation.weights))
            for reader in self.structure.readers[operation.output]:
                for name in _matrices_of(reader)[:-1] if isinstance(reader, Experts) else _matrices_of(reader):
                    own[name] *= norm
                    own[name] = self._stream.of_rows(own[name])
            return
        for writer in self.structure.writers(operation.inputs[1]) or ():
            name = _matrices_of(writer)[-1]
            own[name] = self._stream.of_columns(own[name])
            if f"{name}_bias" in own:
                own[f"{name}_bias"] = self._stream.of_rows(own[f"{name}_bias"])

    def _balance(self, own: Tensors, matrix: MatMul) -> None:
        """Goes back from a matrix, as far as the operations let a rotation or a scale through."""
        maker_of = self.structure.maker_of
        name = matrix.weights
        mixer = maker_of(matrix.inputs[0])
        passes_scales = True
        if isinstance(mixer, RmsNorm) and mixer.group is None and mixer.weights:
            own[name] *= _take_norm(own, mixer.weights)
            mixer = maker_of(mixer.inputs[0])
            passes_scales = False
        # Attention only averages each head's values, and a gate only multiplies its `up`.
        match mixer:
            case Attention(inputs=(_, _, values, *_), heads=heads) if isinstance(v := maker_of(values), MatMul):
                self._rotate_values(own, v.weights, name, heads.value_size)
                if passes_scales:
                    by_head = own[name].reshape(-1, heads.kv_heads, heads.queries // heads.kv_heads, heads.value_size)
                    _scale_rows(own, v.weights, _even_out(by_head, (0, 2)).ravel())
            case Glu(inputs=(_, linear), activation=activation) if isinstance(up := maker_of(linear), MatMul):
                if passes_scales and activation.is_linear_in_up:
                    _scale_rows(own, up.weights, _even_out(own[name], (-2,)))

    def _rotate_values(self, own: Tensors, v: str, writer: str, head_size: int) -> None:
        rotation = self._values[head_size]
        own[v] = (rotation.T @ own[v].reshape(-1, head_size, self.graph.hidden_size)).reshape(own[v].shape)
        for name in {writer, f"{v}_bias"} & own.keys():
            own[name] = (own[name].reshape(-1, head_size) @ rotation).reshape(own[name].shape)

    def _read(self, name: str) -> NDArray[Any]:
        array = np.asarray(self._tensors[name]())
        return np.array(array, array.dtype if array.dtype.kind == "i" else np.float32, order="C")


def _can_rotate_residual(structure: Structure) -> bool:
    """Whether only plain norms before matrices read the stream, and only matrices add to it."""
    graph = structure.graph
    if not graph.predicts or len(graph.stages[0]) > 1:
        return False
    streams = [graph.embedding.output]
    for stream in streams:
        for reader in structure.readers[stream]:
            match reader:
                case RmsNorm(group=None, weights=str()):
                    if not all(isinstance(each, MatMul | Experts) for each in structure.readers[reader.output]):
                        return False
                case Add(inputs=(x, change)) if x is stream and structure.writers(change):
                    streams.append(reader.output)
                case _:
                    return False
    return True


def _matrices_of(operation: Operation) -> list[str]:
    assert isinstance(operation, MatMul | Experts)
    return operation.projections if isinstance(operation, Experts) else [operation.weights]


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
