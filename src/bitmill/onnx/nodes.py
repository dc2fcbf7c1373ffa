"""Turns a session's nodes into records for `compute`, and keeps them until the session drops them."""

import ctypes
from ctypes import CFUNCTYPE, c_void_p
from dataclasses import dataclass

from bitmill.kernels.matmul import arena
from bitmill.kernels.rowwise import halves
from bitmill.onnx import compute
from bitmill.onnx.c_api import Api, message
from bitmill.onnx.graph_view import FLOAT16
from bitmill.onnx.node_info import NodeInfo
from bitmill.onnx.operators import LUT_SETTING, Choice, Operator, OperatorArguments, matmul_kernel
from bitmill.onnx.placement import creation
from bitmill.onnx.runner import Runner
from bitmill.runtime.places import Argument, Buffer
from bitmill.runtime.plan import Plan
from bitmill.runtime.pool import function_address, keep_forever
from bitmill.simd import jit
from bitmill.simd.records import FieldValue, Memory
from bitmill.simd.types import U16


@dataclass(frozen=True)
class Variant:
    """An operator as it was registered."""

    api: Api
    operator: Operator
    element_type: int
    scale_type: int
    kernel: str | None
    uses_lut: bool


class _Node:
    def __init__(self, variant: Variant, info: NodeInfo) -> None:
        self.variant = variant
        operator = variant.operator
        self.label = label(variant, info)
        connected = {operator.inputs[index]: index for index in info.connected_inputs()}
        self._attributes = info.attributes(operator.attributes)
        self.departure = operator.review(self._attributes, connected)
        self._choice = Choice(variant.kernel, variant.uses_lut or info.session_setting(LUT_SETTING) == "1")
        self._kernel = matmul_kernel(self._attributes, self._choice)  # Until it meets its weights.
        self._activations = {name: index for name, index in connected.items() if name in operator.activations}
        self._weights = {name: index for name, index in connected.items() if name not in operator.activations}

        constants = {name: info.constant(index) for name, index in self._weights.items()}
        if any(array is None for array in constants.values()):
            self.record = compute.NodeRecord.fill(through_python=function_address(_run_with_fed_weights), **_lifetime())
        else:
            with arena.together():
                self.record = self._pack(constants)
        creation.ran(info.name, operator.name, self._kernel, self._choice, self._attributes)

    def run_with_fed_weights(self, context: int) -> int:
        api = self.variant.api
        tensors = {name: api.get(c_void_p, "KernelContext_GetInput", context, i) for name, i in self._weights.items()}
        record = self._pack({name: api.array(tensor) for name, tensor in tensors.items()})
        return _Compute(jit.native(compute.compute))(record.address, context) or 0

    def _pack(self, weights: OperatorArguments) -> Memory:
        built = self.variant.operator.build(weights | self._attributes, self._choice)
        self._kernel = built.kernel
        widths = [built.outputs, *(built.widths[name] for name in self._activations)]
        if self.variant.element_type == FLOAT16:
            arguments = [Argument(width, U16) for width in widths]
            floats = list(map(Buffer, widths))
            output, *inputs = (halves.step(arguments[i], floats[i], widen=i > 0) for i in range(len(widths)))
            steps = Plan([*inputs, *built.steps(*floats), output], *arguments)
        else:
            arguments = list(map(Argument, widths))
            steps = Plan(built.steps(*arguments), *arguments)
        expected = compute.Input.fill_array(
            {
                "index": index,
                "width": built.widths[name],
                "misshapen": message(
                    self.label, f"{name} must have a row of {built.widths[name]} values for each token."
                ),
            }
            for name, index in self._activations.items()
        )
        return compute.NodeRecord.fill(
            api=self.variant.api.address,
            inputs=expected,
            input_count=len(self._activations),
            outputs=built.outputs,
            runner=Runner.of(steps, self.label),
            **_lifetime(),
        )


_nodes: dict[int, _Node] = {}
_Compute = CFUNCTYPE(c_void_p, c_void_p, c_void_p)


def label(variant: Variant, info: NodeInfo) -> str:
    return f"bitmill's {variant.operator.name}, node {info.name!r}"


def create(variant: Variant, info: NodeInfo) -> int:
    """The address of the node's record."""
    node = _Node(variant, info)
    if node.departure:
        creation.warn_of_departure(node.label, node.departure)
    _nodes[node.record.address] = node
    return node.record.address


def _lifetime() -> dict[str, FieldValue]:
    is_running = function_address(ctypes.pythonapi.Py_IsInitialized)
    return {"python_is_running": is_running, "release": function_address(_release)}


def _drop(address: int) -> None:
    del _nodes[address]


def _run_fed(address: int, context: int) -> int:
    node = _nodes[address]
    try:
        return node.run_with_fed_weights(context)
    except BaseException as error:  # Nothing may unwind into ONNX Runtime, or be lost on the way.
        return node.variant.api.status(node.label, error)


_release = CFUNCTYPE(None, c_void_p)(_drop)
_run_with_fed_weights = _Compute(_run_fed)
keep_forever((_nodes, _release, _run_with_fed_weights))
