"""ONNX Runtime as an oracle."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper


def value_info(name, array):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)


def to_model(graph):
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def one_node(operator, inputs, fed, **attributes):
    """`inputs` maps names to arrays or None, in the operator's order. Those not in `fed` are constants."""
    names = [name if array is not None else "" for name, array in inputs.items()]
    node = helper.make_node(operator, names, ["Y"], "the_node", domain="com.microsoft", **attributes)
    constants = [numpy_helper.from_array(inputs[name], name) for name in names if name and name not in fed]
    declared = [value_info(name, inputs[name]) for name in fed]
    return to_model(helper.make_graph([node], "test", declared, [value_info("Y", inputs[names[0]])], constants))


def options(**config):
    made = onnxruntime.SessionOptions()
    made.intra_op_num_threads, made.log_severity_level = 2, 4
    for key, value in config.items():
        made.add_session_config_entry(key, value)
    return made


def run(operator, inputs, fed, session_options=None, **attributes):
    model = one_node(operator, inputs, fed, **attributes).SerializeToString()
    session = onnxruntime.InferenceSession(model, session_options or options())
    return session.run(None, {name: inputs[name] for name in fed})[0]


def pack_bits(codes, bits):
    """Along the last axis, lowest bits first, by NumPy's own bit functions."""
    spread = np.unpackbits(codes.astype(np.uint8)[..., None], axis=-1, count=bits, bitorder="little")
    return np.packbits(spread.reshape(*codes.shape[:-1], -1), axis=-1, bitorder="little")


def nbits_case(rng, m, n, k, block, bits, zeros=None, g_idx=None, bias=False, dtype=np.float32):
    """MatMulNBits' inputs, attributes and float64 result. `zeros` is None, "packed", "float" or a number."""
    blocks = -(-k // block)
    codes = rng.integers(0, 2**bits, (n, blocks, block))
    scales = (rng.uniform(0.5, 1.5, (n, blocks)) * rng.choice([-1, 1], (n, blocks)) / 2**bits).astype(dtype)
    if zeros == "packed":
        points = rng.integers(0, 2**bits, (n, blocks))
    elif zeros == "float":
        points = rng.uniform(0, 2**bits - 1, (n, blocks)).astype(dtype)
    else:
        points = np.full((n, blocks), max(2**bits // 2 - 0.5 * (bits == 1), 0) if zeros is None else zeros, dtype)
    inputs = {
        "A": rng.standard_normal((m, k)).astype(dtype),
        "B": pack_bits(codes, bits),
        "scales": scales,
        "zero_points": pack_bits(points, bits) if zeros == "packed" else None if zeros is None else points,
        "g_idx": g_idx,
        "bias": rng.standard_normal(n).astype(dtype) if bias else None,
    }
    group = np.arange(k) // block if g_idx is None else g_idx
    weights = (codes.reshape(n, -1)[:, :k] - points.astype(float)[:, group]) * scales.astype(float)[:, group]
    expected = inputs["A"].astype(float) @ weights.T + (inputs["bias"] if bias else 0)
    return inputs, {"K": k, "N": n, "block_size": block, "bits": bits}, expected
