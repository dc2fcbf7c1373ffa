"""Every family and option of onnxruntime-genai's builder, as tiny random models, beside stock ONNX Runtime."""

import itertools

import genai_exports
import numpy as np
import onnx
import onnxruntime
import ort_oracle
import pytest
from families import IDS
from support import error

import bitmill

OPTIONS = [
    ("llama", {"precision": "int8"}),
    ("llama", {"is_symmetric": "false", "op_types_to_quantize": "MatMul/Gather"}),
    ("llama", {"op_types_to_quantize": "MatMul/Gather"}),
    ("llama-tied", {"algo_config": "k_quant_last"}),
    ("llama-tied", {"prune_lm_head": "true"}),
    ("lfm2_moe", {"moe_quant_type": "int8"}),
    ("llama", {"kv_cache_quant_scheme": "int8_per_tensor"}),
    ("gpt_oss", {"kv_cache_quant_scheme": "int8_per_channel"}),
    ("llama", {"kv_cache_quant_scheme": "int4_per_channel"}),
]
# What finds the lengths, chooses Phi's tables, and looks up and scales an embedding in floats.
OUTSIDE = {"ReduceSum", "Sub", "Cast", "Shape", "Gather", "Greater", "If", "Unsqueeze", "Mul"}
CUTS = [0, 45, 46, 47, 60, 61, 140, 141, 142]  # They pass the windows, their caches' ends and Phi's short context.
WINDOWED_CAPACITY = 46


def in_floats(folder):
    """Returns the model without the accuracy level that makes stock round its activations."""
    model = onnx.load(folder / "model.onnx")
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0
    return model


def empty_states(model):
    attentions = [node for node in model.graph.node if node.op_type == "GroupQueryAttention"]
    evicting = {name for node in attentions if "sliding_window_cache" in str(node.attribute) for name in node.input}
    states = {}
    for each in (each for each in model.graph.input if each.name.startswith("past")):
        kind = each.type.tensor_type
        shape = [1, *(size.dim_value for size in kind.shape.dim[1:])]
        if each.name.endswith(("key", "value")):
            shape[2:] = [WINDOWED_CAPACITY * (each.name in evicting), shape[3] or 32]
        states[each.name] = np.zeros(shape, onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))
    return states


def logits_in_pieces(session, states):
    names = [each.name for each in session.get_outputs()]
    pieces = []
    for start, stop in itertools.pairwise(CUTS):
        feed = {"input_ids": IDS[None, start:stop], "attention_mask": np.ones((1, stop), np.int64)}
        if any(each.name == "position_ids" for each in session.get_inputs()):
            feed["position_ids"] = np.tile(np.arange(start, stop), (3, 1, 1))
        results = dict(zip(names, session.run(None, feed | states), strict=True))
        states = {name: results["present." + name.partition(".")[2]] for name in states}
        pieces.append(results["logits"][0])
    return pieces


@pytest.mark.parametrize(("name", "options"), [*((name, {}) for name in genai_exports.CASES), *OPTIONS], ids=str)
def test_an_export_is_one_region_and_opens(name, options, tmp_path):
    folder = genai_exports.export(name, tmp_path, **options)
    model = in_floats(folder)
    hooked = ort_oracle.options()
    bitmill.onnx.register(hooked, kernel="float")
    ours, stock = (
        onnxruntime.InferenceSession(model.SerializeToString(), each) for each in (hooked, ort_oracle.options())
    )
    placements = bitmill.onnx.placements(ours)
    assert {each.operator for each in placements if each.reason or not each.kernel} <= OUTSIDE
    assert len({each.region for each in placements} - {None}) == 1 + ("prune_lm_head" in options)

    found, expected = (logits_in_pieces(each, empty_states(model)) for each in (ours, stock))
    rounds = "kv_cache_quant_scheme" in options or "moe_quant_type" in options
    assert max(map(error, found, expected)) < (2e-2 if rounds else 1e-4)

    loaded = bitmill.load(folder, kernel="float")
    if "kv_cache_quant_scheme" not in options:  # `load` has a KV cache of its own.
        prompt = loaded.logits(IDS[: CUTS[1]])
        assert error(prompt[-len(expected[0]) :], expected[0]) < (2e-2 if rounds else 1e-3)
