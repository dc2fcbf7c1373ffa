"""Writes a small ONNX model, because ONNX Runtime may be installed without the `onnx` package.

The numbers are the field numbers of onnx.proto.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A node's inputs in order: the name of a graph input, a constant, or None for one left out.
NodeInputs = Sequence[str | NDArray[Any] | None]
Attributes = Mapping[str, float | str]

_ELEMENT_TYPES = {"float32": 1, "uint8": 2}


def serialized(operator: str, nodes: Sequence[NodeInputs], attributes: Attributes) -> bytes:
    """A model of independent com.microsoft nodes, each with one output."""
    settings = b"".join(_field(5, _attribute(name, value)) for name, value in attributes.items())
    fed = dict.fromkeys(given for node in nodes for given in node if isinstance(given, str))
    graph = [_field(2, "bench"), *(_field(11, _floats_named(name)) for name in fed)]
    for index, node in enumerate(nodes):
        names = b""
        for position, given in enumerate(node):
            if isinstance(given, np.ndarray):
                graph.append(_field(5, _tensor(f"constant{index}.{position}", given)))
                given = f"constant{index}.{position}"
            names += _field(1, given or "")
        identity = _field(2, f"Y{index}") + _field(4, operator) + _field(7, "com.microsoft")
        graph += [_field(1, names + identity + settings), _field(12, _floats_named(f"Y{index}"))]
    opsets = _field(8, _field(2, 21)) + _field(8, _field(1, "com.microsoft") + _field(2, 1))
    return _field(1, 10) + opsets + _field(7, b"".join(graph))


def _attribute(name: str, value: float | str) -> bytes:
    if isinstance(value, float):
        return _field(1, name) + b"\x15" + np.float32(value).tobytes() + _field(20, 1)
    return _field(1, name) + (
        _field(3, value) + _field(20, 2) if isinstance(value, int) else _field(4, value) + _field(20, 3)
    )


def _floats_named(name: str) -> bytes:
    return _field(1, name) + _field(2, _field(1, _field(1, _ELEMENT_TYPES["float32"])))


def _tensor(name: str, array: NDArray[Any]) -> bytes:
    shape = b"".join(_field(1, size) for size in array.shape)
    return shape + _field(2, _ELEMENT_TYPES[array.dtype.name]) + _field(8, name) + _field(9, array.tobytes())


def _field(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
