"""bitmill's operators as custom ones, under the names of ONNX Runtime's own, which they then replace."""

import ctypes
import functools
import itertools
from ctypes import c_size_t, c_void_p

from bitmill.onnx import c_api, compute, nodes
from bitmill.onnx.c_api import Api, callback
from bitmill.onnx.graph_view import FLOAT16, FLOAT32
from bitmill.onnx.node_info import NodeInfo
from bitmill.onnx.operators import OPERATORS
from bitmill.onnx.placement import creation
from bitmill.runtime.pool import keep_forever
from bitmill.simd import jit

_OPTIONAL = 1
_REQUIRED = 0
_ANY_TYPE = 0
_SCALE_TYPES = (FLOAT32, FLOAT16, c_api.BFLOAT16, c_api.E4M3, c_api.E8M0)


@functools.cache
def domain_of(api: Api, kernel: str | None, uses_lut: bool) -> int:
    domain: int = api.get(c_void_p, "CreateCustomOpDomain", b"com.microsoft")
    for operator in OPERATORS:
        # "Any type" leaves out the scales of MXFP4, so QMoE's scale types are listed one by one.
        listed = filter(api.knows_type, _SCALE_TYPES) if "fc1_scales" in operator.inputs else [_ANY_TYPE]
        for types in itertools.product((FLOAT32, FLOAT16), listed):
            api.checked(
                "CustomOpDomain_Add", domain, _custom_op(nodes.Variant(api, operator, *types, kernel, uses_lut))
            )
    return domain


def _custom_op(variant: nodes.Variant) -> int:
    """An OrtCustomOp: a version, and a table of functions."""
    operator = variant.operator
    names = [ctypes.create_string_buffer(name.encode()) for name in (operator.name, f"Idle{operator.name}")]

    def create_kernel(op: int, api: int, info: int, result: int) -> int:
        label = f"bitmill's {operator.name}"
        try:
            node = NodeInfo(variant.api, info)
            label = nodes.label(variant, node)
            c_void_p.from_address(result).value = nodes.create(variant, node)
        except BaseException as error:
            return variant.api.status(label, error)
        return 0

    def input_type(op: int, index: int) -> int:
        if operator.inputs[index] in ("fc1_scales", "fc2_scales"):
            return variant.scale_type
        return variant.element_type if operator.inputs[index] in operator.activations else _ANY_TYPE

    table = (c_size_t * 22)(c_api.VERSION)
    table[2] = callback(lambda op: ctypes.addressof(names[creation.stands_aside]), 1)  # GetName
    table[3] = callback(lambda op: 0, 1)  # GetExecutionProviderType: the CPU
    table[4] = callback(input_type, 2)
    table[5] = callback(lambda op: len(operator.inputs), 1)
    table[6] = callback(lambda op, index: variant.element_type, 2)  # GetOutputType
    table[7] = callback(lambda op: 1, 1)  # GetOutputTypeCount
    table[9] = jit.native(compute.destroy)
    table[10] = callback(lambda op, index: _OPTIONAL if index else _REQUIRED, 2)  # GetInputCharacteristic
    table[11] = callback(lambda op, index: _REQUIRED, 2)  # GetOutputCharacteristic
    table[12] = callback(lambda op, index: 0, 2)  # GetInputMemoryType: the default
    table[13:17] = [callback(lambda op: 1, 1)] * 4  # The arity and homogeneity of variadic arguments.
    table[17] = callback(create_kernel, 4)
    table[18] = jit.native(compute.compute)
    keep_forever(table)
    return ctypes.addressof(table)
