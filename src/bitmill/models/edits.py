"""Changes that bring a checkpoint's tensors to the form that a forward function takes. They wait until one is read."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill.base.errors import FormatError
from bitmill.graph.tensors import LazyTensors, Loaded
from bitmill.models import decimals
from bitmill.quant.quantized import Quantized

Indices = NDArray[np.intp]


class Edits:
    """Names leave out the layer, and a change holds in each layer that has the tensor."""

    def __init__(self, source: str, tensors: LazyTensors, *, is_gguf: bool, has_added_one: bool = False) -> None:
        """`has_added_one` says that a converter has done what `add_one` does, as llama.cpp's always has."""
        self._has_added_one = is_gguf or has_added_one
        self.tensors = dict(tensors)
        self.is_gguf = is_gguf
        self._source = source

    def drop(self, pattern: str) -> None:
        """Drops tensors by whole names."""
        self.tensors = {name: read for name, read in self.tensors.items() if not re.fullmatch(pattern, name)}

    def change(self, pattern: str, function: Callable[[Any], Loaded]) -> None:
        for name in self.tensors:
            if re.fullmatch(rf"(\d+\.)?({pattern})", name):
                self.tensors[name] = partial(self._changed, name, self.tensors[name], function)

    def replace(self, name: str, parts: dict[str, Callable[[Any], Loaded]]) -> None:
        """Replaces a tensor by a tensor for each part, and so too its bias. A part may have its name."""
        for whole in list(self.tensors):
            if match := re.fullmatch(rf"(\d+\.){re.escape(name)}(_bias|)", whole):
                read = self.tensors.pop(whole)
                for part, function in parts.items():
                    if (own := f"{match[1]}{part}{match[2]}") in self.tensors:
                        raise FormatError(f"{self._source}: two tensors stand for {own}.")
                    self.tensors[own] = partial(self._changed, whole, read, function)

    def fold(self, name: str, into: str, function: Callable[[Any, Any], Loaded]) -> None:
        """Replaces two tensors of a layer by one, which has the second's name."""
        for whole in list(self.tensors):
            if (match := re.fullmatch(rf"(\d+\.){name}", whole)) and (target := match[1] + into) in self.tensors:
                with_first = partial(_with_first, function, self.tensors.pop(whole))
                self.tensors[target] = partial(self._changed, target, self.tensors[target], with_first)

    def move_into(self, layer: int, name: str) -> None:
        for whole in {name, f"{name}_bias"} & self.tensors.keys():
            self.tensors[f"{layer}.{whole}"] = self.tensors.pop(whole)

    def cut(self, name: str, parts: dict[str, Indices]) -> None:
        """Cuts a tensor into parts, which between them take each of its rows once."""
        total = sum(indices.size for indices in parts.values())
        self.replace(name, {part: partial(_rows, indices.ravel(), total) for part, indices in parts.items()})

    def split(self, name: str, **sizes: int) -> None:
        self.cut(name, dict(zip(sizes, runs(1, *sizes.values()), strict=True)))

    def halve(self, name: str, first: str, second: str) -> None:
        self.replace(name, {first: partial(_half, 0), second: partial(_half, 1)})

    def unpair(self, name: str, heads: int, size: int, rope_rows: range) -> None:
        """In each head, the `rope_rows` rows lie in RoPE's pairs. This puts the two of a pair half of them apart."""
        order = np.arange(heads * size).reshape(heads, size)
        order[:, rope_rows] = order[:, [*rope_rows[::2], *rope_rows[1::2]]]
        self.cut(name, {name: order})

    def add_one(self, pattern: str) -> None:
        """Adds one to the weights of norms, which safetensors files of some families store centred on zero."""
        if not self._has_added_one:
            self.change(pattern, lambda weights: floats_of(weights) + np.float32(1))

    def recurrent_forms(self) -> None:
        """A convolution becomes [channel][tap], A_log becomes A, and GGUF's columns of one number become flat."""
        self.change(r"(\w+\.)?conv", _by_channel)
        self.change("rates|skips|mixer_norm", lambda vector: floats_of(vector).ravel())
        if not self.is_gguf:
            self.change("rates", lambda logs: np.array([-decimals.exp(each) for each in logs.tolist()], np.float32))

    def _changed(self, name: str, read: Callable[[], Loaded], function: Callable[[Any], Loaded]) -> Loaded:
        tensor = read()
        try:
            return function(tensor)
        except (ValueError, TypeError, IndexError) as error:
            raise FormatError(f"{self._source}: the tensor for {name} does not fit: {error}") from None


def runs(groups: int, *sizes: int) -> list[Indices]:
    """Takes rows that come in groups, with a run of each size in each, and returns every run's rows as [group][row]."""
    return np.split(np.arange(groups * sum(sizes)).reshape(groups, -1), np.cumsum(sizes[:-1]), axis=1)


def floats_of(tensor: Any) -> NDArray[np.float32]:
    return tensor.dequantize() if isinstance(tensor, Quantized) else np.asarray(tensor, np.float32)


def rows_of(tensor: Any, index: Any) -> Quantized | NDArray[Any]:
    rows: Quantized | NDArray[Any] = tensor.take(index) if isinstance(tensor, Quantized) else tensor[index]
    return rows


def _rows(indices: Indices, total: int, tensor: Any) -> Loaded:
    if tensor.shape[:1] != (total,):
        raise ValueError(f"it has shape {list(tensor.shape)}, where the settings need {total} rows.")
    is_one_run = (np.diff(indices) == 1).all()
    return rows_of(tensor, np.s_[indices[0] : indices[-1] + 1] if is_one_run else indices)


def _with_first(function: Callable[[Any, Any], Loaded], read: Callable[[], Loaded], second: Any) -> Loaded:
    return function(read(), second)


def _half(which: int, tensor: Any) -> Loaded:
    count, odd = divmod(tensor.shape[0], 2)
    if odd:
        raise ValueError(f"it cannot hold two matrices in shape {list(tensor.shape)}.")
    return rows_of(tensor, np.s_[which * count : (which + 1) * count])


def _by_channel(weights: Any) -> Loaded:
    """Takes PyTorch's [channel][1][tap], and MLX's [channel][tap][1]."""
    floats = floats_of(weights)
    return floats.reshape(len(floats), -1) if floats.ndim == 3 and 1 in floats.shape[1:] else floats
