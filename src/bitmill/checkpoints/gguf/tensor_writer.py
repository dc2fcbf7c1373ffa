"""A model's tensors by GGUF's names, and in its layout. Both come from undoing what the reader does."""

import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitmill.checkpoints.gguf.reader import own_name_of
from bitmill.graph.tensors import Loaded
from bitmill.models.edits import Edits, Indices
from bitmill.models.transformer import Transformer

_WITHOUT_SUFFIX = ("ssm_a", "ssm_d", "ffn_gate_inp.scale", "ffn_down_exps.scale")


class Encoded(NamedTuple):
    data: NDArray[Any]  # Floats, or each row's bytes.
    type: int


class Joins(Edits):
    """Notes how a family cuts a GGUF file's tensors, so that they can be put together again."""

    def __init__(self, family: Transformer) -> None:
        super().__init__(family.source, {}, is_gguf=True)
        self._fused = family.gguf_fused
        self._cuts: list[tuple[str, dict[str, Indices | None]]] = []
        family.edit(self)

    def cut(self, name: str, parts: dict[str, Indices]) -> None:
        if name in parts or name in self._fused:
            self._cuts.append((name, {**parts}))

    def halve(self, name: str, first: str, second: str) -> None:
        if name in self._fused:
            self._cuts.append((name, {first: None, second: None}))

    def change(self, pattern: str, function: Callable[[Any], Loaded]) -> None:
        return  # In a GGUF file, these only reshape.

    def whole_of(self, name: str) -> str:
        """Returns the name of the tensor that one becomes a part of, or its own."""
        layer, stem, suffix = _parsed(name)
        for whole, parts in reversed(self._cuts) if layer else ():
            stem = whole if stem in parts else stem
        return layer + stem + suffix

    def joined(self, tensors: dict[str, Encoded]) -> dict[str, Encoded]:
        tensors = dict(tensors)
        for whole, parts in reversed(self._cuts):
            for layer, stem, suffix in map(_parsed, list(tensors)):
                if layer and stem == next(iter(parts)):
                    pieces = [tensors.pop(layer + part + suffix) for part in parts]
                    rows = np.concatenate([each.data for each in pieces])
                    places = [indices.ravel() for indices in parts.values() if indices is not None]
                    rows = rows[np.argsort(np.concatenate(places))] if places else rows
                    tensors[layer + whole + suffix] = Encoded(rows, pieces[0].type)
        return tensors


class GgufNames:
    """Inverts a family's table, over the names that llama.cpp has."""

    def __init__(self, family: Transformer, tensors: Collection[str]) -> None:
        import gguf

        known = [name.format(bid=0) for name in gguf.TENSOR_NAMES.values() if "{xid}" not in name]
        known += [f"blk.0.{name}" for name in _WITHOUT_SUFFIX]
        preferred = [each for name in family.gguf_spellings_for(tensors) for each in (name, f"blk.0.{name}")]
        self._names: dict[str, str] = {}
        for name in (*preferred, "output_norm", "blk.0.ffn_norm", *known):
            self._names.setdefault(own_name_of(name, type(family)), name)

    def __call__(self, own: str) -> str:
        layer, stem, suffix = _parsed(own)
        name = self._names.get(f"0.{stem}" if layer else stem)
        if not name:
            raise ValueError(f"bitmill does not write this model's tensor {own} as GGUF. Save it as a folder.")
        ending = ".bias" if suffix else "" if name.endswith(_WITHOUT_SUFFIX) else ".weight"
        return name.replace("blk.0.", f"blk.{layer}") + ending


def _parsed(name: str) -> tuple[str, str, str]:
    """The layer with its dot, the stem, and any `_bias`."""
    match = re.fullmatch(r"(\d+\.|)(.*?)(_bias|)", name)
    assert match
    return match[1], match[2], match[3]
