"""ONNX Runtime as a contender. It may be installed without `onnx`, so the small graph is written here."""

import importlib.util
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill import Quantized
from bitmill.formats.qmoe import INPUTS, write_experts
from bitmill.onnx import register

# A node's inputs in order: the name of a graph input, a constant, or None for one left out.
NodeInputs = Sequence[str | NDArray[Any] | None]
Attributes = Mapping[str, float | str]

_ELEMENT_TYPES = {"float32": 1, "uint8": 2}


def is_installed() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


def session(
    operator: str,
    nodes: Sequence[NodeInputs],
    attributes: Attributes,
    threads: int,
    lut: bool = False,
    hook: bool = False,
) -> Any:
    """A session of independent com.microsoft nodes, each with one output. With `hook`, bitmill runs them."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    if hook:
        register(options)
    if lut:
        options.add_session_config_entry("mlas.use_lut_gemm", "1")
    return onnxruntime.InferenceSession(_model(operator, nodes, attributes), options, ["CPUExecutionProvider"])


def matmul_sessions(
    layers: Sequence[Mapping[str, NDArray[Any]]],
    threads: int,
    *,
    exact: bool = False,
    hook: bool = False,
    **attributes: int,
) -> dict[str, Any]:
    """MatMulNBits nodes on the input "A", under each setting that may be ONNX Runtime's fastest."""
    nodes = [["A", layer["B"], layer["scales"], layer.get("zero_points")] for layer in layers]
    if exact:
        return {"level 0": session("MatMulNBits", nodes, attributes, threads)}
    lossy = {**attributes, "accuracy_level": 4}
    if hook:
        return {"hooked": session("MatMulNBits", nodes, lossy, threads, hook=True)}
    sessions = {"level 4": session("MatMulNBits", nodes, lossy, threads)}
    if attributes["bits"] == 2 and attributes["N"] % 128 == 0:
        sessions["LUT"] = session("MatMulNBits", nodes, lossy, threads, lut=True)
    return sessions


def qmoe_node(layer: Mapping[str, Quantized], k: int) -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
    """The weights and attributes of a QMoE for SwiGLU experts: gate, up and down."""
    gate, up, down = (write_experts(layer[name]) for name in ("gate", "up", "down"))
    fc1 = [np.stack(pair, axis=2).reshape(len(pair[0]), -1, *pair[0].shape[2:]) for pair in zip(gate, up, strict=True)]
    parts = ("experts_weights", "scales", "zero_points")
    tensors = {
        f"{fc}_{p}": a for fc, arrays in (("fc1", fc1), ("fc2", down)) for p, a in zip(parts, arrays, strict=False)
    }
    attributes = {"k": k, "expert_weight_bits": layer["up"].bits, "activation_type": "swiglu", "swiglu_fusion": 1}
    attributes |= {"block_size": block} if (block := layer["up"].block_size) else {}
    return tensors, attributes | {"normalize_routing_weights": 1}


def moe_sessions(
    layers: Sequence[Mapping[str, Quantized]],
    k: int,
    threads: int,
    *,
    levels: Sequence[int] = (0, 4),
    hook: bool = False,
) -> dict[str, Any]:
    """QMoE nodes at each accuracy level."""
    made = [qmoe_node(layer, k) for layer in layers]
    nodes = [["input", "logits", *map(tensors.get, INPUTS[2:13])] for tensors, _ in made]
    return {
        f"level {n}": session("QMoE", nodes, made[0][1] | {"accuracy_level": n}, threads, hook=hook) for n in levels
    }


def run_moe(session: Any, x: NDArray[Any], logits: NDArray[Any]) -> Any:
    return session.run(None, {"input": x, "logits": logits})


def _model(operator: str, nodes: Sequence[NodeInputs], attributes: Attributes) -> bytes:
    """The numbers are the field numbers of onnx.proto."""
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
