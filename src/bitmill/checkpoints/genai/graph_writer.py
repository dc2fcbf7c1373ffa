"""A model's graph as ONNX Runtime's operators, with the inputs and outputs that onnxruntime-genai expects."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitmill.graph import operations as ops
from bitmill.graph.operations import Operation, Rope, Routing, Rows
from bitmill.graph.recording import Graph
from bitmill.graph.tensors import LazyTensors
from bitmill.onnx.tensors.qmoe import interleaved
from bitmill.quant.quantized import Quantized

MICROSOFT = "com.microsoft"
_IN_MICROSOFTS_DOMAIN = ("MatMulNBits", "QMoE", "GatherBlockQuantized", "GroupQueryAttention")
INT8_ACTIVATIONS = 4
_INT32 = 6
_HEAD_MULTIPLE = 16


class ExportedNode(NamedTuple):
    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]

    @property
    def domain(self) -> str:
        return MICROSOFT if self.operator in _IN_MICROSOFTS_DOMAIN else ""


def inexpressible(graph: Graph) -> str | None:
    """What ONNX Runtime's operators lack for this model, if anything."""
    makers = {operation.output: operation for operation in graph.operations}
    attentions = graph.all_of(ops.Attention)
    if len({each.heads for each in attentions}) != 1 or len(attentions) != len(graph.layer_stages):
        return "layers that differ in their attention"
    if any(each.heads.size % _HEAD_MULTIPLE or each.heads.value_size != each.heads.size for each in attentions):
        return f"heads whose size is no multiple of {_HEAD_MULTIPLE}"
    for operation in graph.operations:
        match operation:
            case ops.Attention(inputs=(q, k, _), bias=None, softcap=0):
                ropes = {each.rope if isinstance(each := makers[rows], ops.ApplyRope) else None for rows in (q, k)}
                fits = len(ropes) == 1
            case ops.ApplyRope(rope=rope):
                is_attended = any(operation.output in each.inputs[:2] for each in attentions)
                fits = is_attended and not rope.growth and not rope.delay and rope.dimensions % _HEAD_MULTIPLE == 0
            case ops.RmsNorm():
                fits = operation.weights is not None and (operation.group is None or operation.shares_weights)
            case ops.Glu(activation=activation):
                fits = activation.name in ("silu", "gelu", "sigmoid")
            case ops.Activate():
                fits = operation.function == "tanh" and operation.gain is None
            case ops.Experts(routing=routing, is_gated=True, selection_bias=None, gains=None):
                is_swiglu = operation.activation.name in ("silu", "swiglu")
                fits = is_swiglu and routing == Routing(routing.k, routing.normalize)
            case _:
                fits = isinstance(operation, ops.Embed | ops.MatMul | ops.Add | ops.Clip)
        if not fits:
            return f"its {type(operation).__name__} step"
    return None


class Translation:
    """`keep` takes each initializer as it is made."""

    def __init__(self, graph: Graph, tensors: LazyTensors, keep: Callable[[str, NDArray[Any]], None]) -> None:
        self.nodes: list[ExportedNode] = []
        self._graph = graph
        self._tensors = tensors
        self._keep = keep
        self._constants: set[str] = set()
        self._names: dict[Rows, str] = {}
        self._ropes: dict[Rows, Rope] = {}  # Attention itself applies RoPE to these rows.
        self._angles: dict[Rope, list[str]] = {}
        self._layer = 0
        seen = self._node("ReduceSum", "attention_mask", self._integers([1]), keepdims=0)
        self._last_positions = self._node("Cast", self._node("Sub", seen, self._integers(1)), to=_INT32)
        length = self._node("Gather", self._node("Shape", "attention_mask"), self._integers(1))
        self._length = self._node("Cast", length, to=_INT32)
        for operation in graph.operations:
            self._names[operation.output] = self._translate(operation, *(self._names[x] for x in operation.inputs))
        self.nodes.append(ExportedNode("Identity", [self._names[graph.output]], ["logits"], {}))

    def _translate(self, operation: Operation, *inputs: str) -> str:
        match operation:
            case ops.Embed():
                return self._times(self._embed(operation.table), operation.scale)
            case ops.MatMul():
                return self._linear(operation.weights, *inputs)
            case ops.RmsNorm():
                return self._times(self._norm(operation, *inputs), operation.scale)
            case ops.Add():
                return self._node("Add", inputs[0], self._times(inputs[1], operation.scale))
            case ops.Clip():
                return self._node("Clip", *inputs, self._number(-operation.limit), self._number(operation.limit))
            case ops.Activate():
                return self._times(self._node("Tanh", self._times(inputs[0], operation.slope)), operation.scale)
            case ops.Glu():
                return self._node("Mul", self._activated(operation.activation.name, inputs[0]), inputs[1])
            case ops.ApplyRope():
                self._ropes[operation.output] = operation.rope
                return inputs[0]
            case ops.Attention():
                return self._attention(operation, *inputs)
        assert isinstance(operation, ops.Experts)
        return self._experts(operation, *inputs)

    def _embed(self, name: str) -> str:
        """The head may share its codes."""
        table = self._quantized(name)
        codes, scales = self._matrix(name, table)
        rows = self._node("Reshape", codes, self._integers([0, -1]))
        return self._node(
            "GatherBlockQuantized", rows, "input_ids", scales, bits=table.bits, block_size=table.block_size
        )

    def _linear(self, name: str, x: str) -> str:
        weights = self._tensors[name]()
        bias = [self._floats(f"{name}_bias")] if f"{name}_bias" in self._tensors else []
        if not isinstance(weights, Quantized):
            y = self._node("MatMul", x, self._constant(name, np.asarray(weights, np.float32).T))
            return self._node("Add", y, *bias) if bias else y
        shape = {"N": weights.shape[0], "K": weights.shape[1], "bits": weights.bits, "block_size": weights.block_size}
        inputs = [x, *self._matrix(name, weights), *(["", "", *bias] if bias else [])]
        return self._node("MatMulNBits", *inputs, accuracy_level=INT8_ACTIVATIONS, **shape)

    def _norm(self, norm: ops.RmsNorm, x: str) -> str:
        groups = self._node("Reshape", x, self._integers([0, 0, -1, norm.group])) if norm.group else x
        y = self._node("SimplifiedLayerNormalization", groups, self._floats(str(norm.weights)), epsilon=norm.epsilon)
        return self._node("Reshape", y, self._integers([0, 0, -1])) if norm.group else y

    def _activated(self, function: str, x: str) -> str:
        if function == "gelu":
            return self._node("Gelu", x, approximate="tanh")
        sigmoid = self._node("Sigmoid", x)
        return self._node("Mul", x, sigmoid) if function == "silu" else sigmoid

    def _attention(self, attention: ops.Attention, *qkv: str) -> str:
        rope = self._ropes.get(attention.inputs[0])
        past, present = ([f"{each}.{self._layer}.{part}" for part in ("key", "value")] for each in ("past", "present"))
        self._layer += 1
        inputs = [
            *qkv,
            *past,
            self._last_positions,
            self._length,
            *(self._cosines_and_sines(rope) if rope else ["", ""]),
        ]
        inputs += ["", "", self._floats(attention.sinks)] if attention.sinks else []
        attributes = {
            "num_heads": attention.heads.queries,
            "kv_num_heads": attention.heads.kv_heads,
            "scale": float(attention.scale),
            "local_window_size": attention.window or -1,
            "do_rotary": int(rope is not None),
        }
        y = self._node("GroupQueryAttention", *inputs, **attributes)
        self.nodes[-1].outputs.extend(present)
        return y

    def _cosines_and_sines(self, rope: Rope) -> list[str]:
        """ONNX Runtime works them out on loading, so they take no room in the file."""
        if rope not in self._angles:
            positions = self._node("Range", *map(self._number, (0, self._graph.context, 1)))
            frequencies = self._constant(f"frequencies.{len(self._angles)}", np.array(rope.frequencies, np.float32))
            angles = self._node("Mul", self._node("Unsqueeze", positions, self._integers([1])), frequencies)
            self._angles[rope] = [self._times(self._node(name, angles), rope.amplitude) for name in ("Cos", "Sin")]
        return self._angles[rope]

    def _experts(self, experts: ops.Experts, x: str, logits: str) -> str:
        """QMoE takes its logits as a matrix."""
        gate, up, down = (self._stack(name) for name in experts.projections)
        inputs = [x, self._node("Flatten", logits, axis=2)]
        for part, arrays in (("fc1", interleaved(gate, up)), ("fc2", down)):
            names = [self._constant(f"{experts.stem}.{part}.{index}", each) for index, each in enumerate(arrays)]
            inputs += [*names, ""][:3]
        if not experts.routing.normalize:  # It would take the softmax of the chosen alone.
            inputs += [*[""] * 6, self._node("Softmax", inputs[1])]
        sample = self._each_expert(experts.projections[0])[0]
        activation = experts.activation
        attributes = {
            "k": experts.routing.k,
            "normalize_routing_weights": int(experts.routing.normalize),
            "expert_weight_bits": sample.bits,
            "block_size": sample.block_size,
            "activation_type": "swiglu",
            "swiglu_fusion": 1,
            "activation_alpha": float(activation.alpha),
            "activation_beta": float(activation.beta),
        }
        attributes |= {"swiglu_limit": float(activation.limit)} if activation.limit < math.inf else {}
        return self._node("QMoE", *inputs, **attributes)

    def _stack(self, name: str) -> list[NDArray[Any]]:
        """Codes, scales and any biases."""
        experts = self._each_expert(name)
        bias = [np.asarray(self._tensors[f"{name}_bias"](), np.float32)] if f"{name}_bias" in self._tensors else []
        return [np.stack([each.stream for each in experts]), np.stack([e.scales[0].floats() for e in experts]), *bias]

    def _each_expert(self, name: str) -> list[Quantized]:
        stack: Any = self._tensors[name]()
        return stack if isinstance(stack, list) else list(map(stack.take, range(stack.shape[0])))

    def _quantized(self, name: str) -> Quantized:
        weights = self._tensors[name]()
        assert isinstance(weights, Quantized)
        return weights

    def _matrix(self, name: str, weights: Quantized) -> list[str]:
        scales = weights.scales[0].floats()
        codes = weights.stream.reshape(*scales.shape, -1)
        return [self._constant(f"{name}.codes", codes), self._constant(f"{name}.scales", scales)]

    def _times(self, x: str, factor: float) -> str:
        return x if factor == 1 else self._node("Mul", x, self._number(factor))

    def _floats(self, name: str) -> str:
        return self._constant(name, np.asarray(self._tensors[name](), np.float32))

    def _number(self, value: float) -> str:
        return self._constant(f"float {value}", np.array(value, np.float32))

    def _integers(self, values: int | list[int]) -> str:
        return self._constant(f"integers {values}", np.array(values, np.int64))

    def _constant(self, name: str, array: NDArray[Any]) -> str:
        if name not in self._constants:
            self._constants.add(name)
            self._keep(name, array)
        return name

    def _node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = f"{operator} {len(self.nodes)}"
        self.nodes.append(ExportedNode(operator, list(inputs), [output], attributes))
        return output
