"""bitmill inside ONNX Runtime."""

import ctypes
import gc
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import ort_oracle
import psutil
import pytest
from onnx import helper, numpy_helper
from ort_oracle import nbits_case, one_node, qmoe_case, to_model, value_info
from ort_sessions import hooked, session
from support import BOUNDS, error, gaussian, run_python, same_bits

import bitmill
from bitmill.onnx import library, nodes, provider

ROUTED = ["input", "router_probs"]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def directly(inputs, **attributes):
    return bitmill.onnx.MatMulNBits(*list(inputs.values())[1:], **attributes)(inputs["A"])


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize("fed", [[], ["scales"], ["B", "zero_points", "bias"]])
def test_a_node_gives_the_operators_own_bits(dtype, level, fed, rng):
    inputs, attributes, _ = nbits_case(rng, 600, 70, 100, 32, 4, "packed", bias=True, dtype=dtype)
    inputs["A"] = inputs["A"].reshape(2, 300, 100)
    found = ort_oracle.run("MatMulNBits", inputs, ["A", *fed], hooked(), **attributes, accuracy_level=level)
    assert same_bits(found, directly(inputs, **attributes, accuracy_level=level))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_constant_weights_run_without_python(dtype, rng):
    inputs, attributes, _ = nbits_case(rng, 64, 512, 512, 32, 4, dtype=dtype)
    made, calls = session(one_node("MatMulNBits", inputs, ["A"], **attributes)), []
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_filename))
    made.run(None, {"A": inputs["A"]})
    sys.setprofile(None)
    assert calls
    assert not [name for name in calls if name.startswith(bitmill.__path__[0])]


def test_fed_weights_may_change_between_runs(rng):
    cases = [nbits_case(rng, 9, 40, 64, 32, 4) for _ in range(2)]
    made = session(one_node("MatMulNBits", cases[0][0], ["A", "B", "scales"], **cases[0][1]))
    for inputs, _, expected in cases:
        assert error(made.run(None, {name: inputs[name] for name in ("A", "B", "scales")})[0], expected) < 2e-6
    with pytest.raises(Exception, match=r"the_node.*scales must have shape"):
        made.run(None, {"A": inputs["A"], "B": inputs["B"], "scales": inputs["scales"][:3]})


@pytest.mark.parametrize(
    ("bits", "zeros", "grouped"),
    [(8, "float", False), (8, None, True), (2, "float", True), (2, None, True), (4, "packed", True), (3, None, False)],
)
def test_matmul_nodes_that_stock_refuses_or_gets_wrong(bits, zeros, grouped, rng):
    g_idx = rng.permutation(np.arange(128, dtype=np.int32) // 32) if grouped else None
    inputs, attributes, expected = nbits_case(rng, 30, 40, 128, 32, bits, zeros, g_idx)
    assert error(ort_oracle.run("MatMulNBits", inputs, ["A"], hooked(), **attributes), expected) < BOUNDS["float"]
    inputs["A"][3, 5] = np.nan
    lossy = ort_oracle.run("MatMulNBits", inputs, ["A"], hooked(), **attributes, accuracy_level=4)
    assert np.isnan(lossy).all(axis=1).tolist() == [row == 3 for row in range(30)]


@pytest.mark.parametrize(
    ("bits", "block", "settings"),
    [
        (4, 32, {"swiglu_fusion": 1}),
        (4, None, {"swiglu_fusion": 2}),
        (2, 32, {"fc3": True, "fc2_expert_weight_bits": 8}),
        (3, 32, {"activation_type": "relu2"}),
        (8, 32, {"activation_type": "geglu", "swiglu_fusion": 1}),
        ("nvfp4", 16, {"swiglu_fusion": 1}),
    ],
)
@pytest.mark.parametrize("fed", [[], ["fc2_experts_weights"]])
def test_qmoe_nodes(bits, block, settings, fed, rng):
    inputs, attributes, reference = qmoe_case(rng, 10, bits, block, **settings)
    assert error(ort_oracle.run("QMoE", inputs, ROUTED + fed, hooked("float"), **attributes), reference()) < 1e-5


@pytest.mark.skipif(onnxruntime.__version__ < "1.32", reason="has no 8-bit exponent type")
def test_mxfp4_in_float16_with_router_weights(rng):
    inputs, attributes, reference = qmoe_case(rng, 10, "fp4", 32, dtype=np.float16, swiglu_fusion=1)
    inputs["router_weights"] = rng.uniform(1, 2, (10, 4)).astype(np.float16)
    found = ort_oracle.run("QMoE", inputs, [*ROUTED, "router_weights"], hooked("float"), **attributes)
    assert error(found, reference(inputs["router_weights"].astype(float))) < 2.0**-11


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_expert_weights_declared_the_old_way_round(bits, rng):
    inputs, attributes, reference = qmoe_case(rng, 10, bits, None, swiglu_fusion=1)
    inputs["fc1_experts_weights"] = inputs["fc1_experts_weights"].reshape(4, 128, -1)
    inputs["fc2_experts_weights"] = inputs["fc2_experts_weights"].reshape(4, 256, -1)
    assert error(ort_oracle.run("QMoE", inputs, ROUTED, hooked(), **attributes), reference()) < 1e-5


@pytest.mark.parametrize(
    ("setting", "fix"), [({"normalize_routing_weights": 0}, "it to 1"), ({"use_sparse_mixer": 1}, "use_sparse_mixer=0")]
)
def test_a_departure_from_stock_warns_once_per_session(setting, fix, rng):
    inputs, attributes, reference = qmoe_case(rng, 10, 4, 32, swiglu_fusion=1, **setting)
    model = one_node("QMoE", inputs, ROUTED, **attributes)
    second = model.graph.node.add()
    second.CopyFrom(model.graph.node[0])
    second.name, second.input[0], second.output[0] = "another", "Y", "Z"
    model.graph.output.append(value_info("Z", inputs["input"]))
    with pytest.warns(UserWarning, match=f"the_node.*set {fix}") as caught:
        sessions = [session(model), session(model)]
    assert len(caught) == 2
    assert error(sessions[0].run(["Y"], {name: inputs[name] for name in ROUTED})[0], reference()) < 1e-5


def test_a_node_that_matches_stock_does_not_warn(rng):
    inputs, attributes, _ = qmoe_case(rng, 1, 4, 32, swiglu_fusion=1)
    with warnings.catch_warnings(action="error"):
        assert session(one_node("QMoE", inputs, ROUTED, **attributes))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("bits", "dtype"), [(2, "f4"), (3, "f2"), (4, "f4"), (8, "f4"), ("fp4", "f4")])
@pytest.mark.parametrize("has_ties", [False, True])
def test_a_node_that_leaves_its_routing_unset_computes_what_stock_does(bits, dtype, has_ties, rng):
    inputs, attributes, _ = qmoe_case(rng, 10, bits, 32, swiglu_fusion=1, dtype=dtype)
    del attributes["normalize_routing_weights"]
    attributes |= {"weights_prepacked": 0} if bits == 3 else {}
    if has_ties:
        inputs["router_probs"][:] = 1
    stock = ort_oracle.run("QMoE", inputs, ROUTED, **attributes)
    assert error(ort_oracle.run("QMoE", inputs, ROUTED, hooked(), **attributes), stock) < 0.03


@pytest.mark.parametrize("fed", [[], ["fc1_scales"]])
@pytest.mark.parametrize(
    "setting", [{"quant_type": "fp8"}, {"swiglu_limit_after_activation": 1}, {"swiglu_interleaved": 1}]
)
def test_refusals_come_at_session_creation(setting, fed, rng):
    inputs, attributes, _ = qmoe_case(rng, 1, 4, 32, swiglu_fusion=1)
    model = one_node("QMoE", inputs, ROUTED + fed, **attributes | setting)
    with warnings.catch_warnings(action="error"):  # It is only a warning, if ONNX Runtime takes the node itself.
        with pytest.raises(Exception, match=f"node 'the_node': {next(iter(setting))}"):
            session(model)


def test_bad_shapes_are_statuses(rng):
    inputs, attributes, _ = nbits_case(rng, 2, 32, 64, 32, 4)
    if onnxruntime.__version__ >= "1.32":  # An older one takes the node, which is then left to it.
        with pytest.raises(Exception, match="node 'the_node': B must have shape"):
            session(one_node("MatMulNBits", inputs, ["A"], **attributes | {"N": 64}))
    made = session(one_node("MatMulNBits", inputs, ["A"], **attributes))
    for shape in [(2, 63), ()]:
        with pytest.raises(Exception, match="node 'the_node': A must have a row of 64"):
            made.run(None, {"A": np.ones(shape, np.float32)})
    assert [made.run(None, {"A": np.ones(s, np.float32)})[0].shape for s in [(64,), (0, 64)]] == [(32,), (0, 32)]

    inputs, attributes, _ = qmoe_case(rng, 3, 4, 32, swiglu_fusion=1)
    with pytest.raises(Exception, match="router_probs must have a row of 4"):
        session(one_node("QMoE", inputs, ROUTED, **attributes)).run(
            None, {"input": inputs["input"], "router_probs": inputs["router_probs"][:2]}
        )


def test_nodes_fused_from_dequantize_and_matmul(rng):
    codes, scales = rng.integers(0, 16, (64, 48)), rng.uniform(0.5, 1, (2, 48)).astype(np.float32)
    x, bias = gaussian(rng, 30, 64), gaussian(rng, 48)
    steps = [
        helper.make_node("DequantizeLinear", ["codes", "scales"], ["W"], axis=0, block_size=32),
        helper.make_node("MatMul", ["A", "W"], ["product"]),
        helper.make_node("Add", ["product", "bias"], ["Y"]),
    ]
    constants = [numpy_helper.from_array(scales, "scales"), numpy_helper.from_array(bias, "bias")]
    constants.append(helper.make_tensor("codes", onnx.TensorProto.INT4, codes.shape, (codes - 8).ravel()))
    before = set(nodes._nodes)
    made = session(to_model(helper.make_graph(steps, "qdq", [value_info("A", x)], [value_info("Y", x)], constants)))
    assert len(set(nodes._nodes) - before) == 1
    assert error(made.run(None, {"A": x})[0], x @ ((codes - 8) * scales.repeat(32, 0)) + bias) < BOUNDS["dot"]


def test_a_subgraph_and_external_data(rng, tmp_path):
    inputs, attributes, expected = nbits_case(rng, 9, 64, 64, 32, 4)
    inner, x = one_node("MatMulNBits", inputs, ["A"], **attributes).graph, inputs["A"]
    branches = {
        "then_branch": helper.make_graph(inner.node, "then", [], inner.output),
        "else_branch": helper.make_graph(
            [helper.make_node("Neg", ["A"], ["minus"])], "else", [], [value_info("minus", x)]
        ),
    }
    declared = [value_info("A", x), value_info("flag", np.array(True))]
    choice = helper.make_node("If", ["flag"], ["Z"], **branches)
    model = to_model(helper.make_graph([choice], "outer", declared, [value_info("Z", x)], inner.initializer))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    made = onnxruntime.InferenceSession(tmp_path / "model.onnx", hooked())
    assert same_bits(made.run(None, {"A": x, "flag": np.array(True)})[0], directly(inputs, **attributes))
    assert error(directly(inputs, **attributes), expected) < BOUNDS["float"]


def test_several_sessions_and_concurrent_runs(rng):
    inputs, attributes, _ = nbits_case(rng, 40, 300, 400, 32, 2)
    model, kernels = one_node("MatMulNBits", inputs, ["A"], **attributes), ("lut", "dot", "float")
    sessions = {kernel: session(model, hooked(kernel)) for kernel in kernels}
    expected = {kernel: directly(inputs, **attributes, kernel=kernel) for kernel in kernels}

    def run(index):
        kernel, rows = kernels[index % 3], 1 + index % 40
        return same_bits(sessions[kernel].run(None, {"A": inputs["A"][:rows]})[0], expected[kernel][:rows])

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(run, range(600)))


def test_the_lut_setting_makes_two_bit_nodes_lossy(rng):
    for bits, kernel in ((2, "auto"), (4, "float")):
        inputs, attributes, _ = nbits_case(rng, 4, 128, 128, 32, bits)
        found = ort_oracle.run("MatMulNBits", inputs, ["A"], hooked(**{"mlas.use_lut_gemm": "1"}), **attributes)
        assert same_bits(found, directly(inputs, **attributes, kernel=kernel))


def test_dropped_sessions_leave_nothing_behind(rng):
    inputs, attributes, _ = nbits_case(rng, 1, 1024, 2048, 32, 4)
    model = one_node("MatMulNBits", inputs, ["A"], **attributes)

    def after(count):
        for _ in range(count):
            session(model).run(None, {"A": inputs["A"]})
        gc.collect()
        return len(nodes._nodes) + len(provider._providers), psutil.Process().memory_info().rss

    (live, resident), (live_later, resident_later) = after(20), after(200)
    assert live_later == live
    assert resident_later - resident < 10 * inputs["B"].nbytes


def test_registering_twice_or_wrongly():
    options = hooked("dot")
    bitmill.onnx.register(options, kernel="dot")
    with pytest.raises(ValueError, match="registered with the dot kernel"):
        bitmill.onnx.register(options)
    with pytest.raises(ValueError, match="kernel must be"):
        hooked("quick")
    with pytest.raises(TypeError, match="SessionOptions"):
        bitmill.onnx.register("model.onnx")


PROGRAM = """
    import numpy as np, onnxruntime, bitmill, ort_oracle
    inputs, attributes, expected = ort_oracle.nbits_case(np.random.default_rng(0), 2, 8, 32, 32, 3)
    model, options = ort_oracle.one_node("MatMulNBits", inputs, ["A"], **attributes), ort_oracle.options()
    {}
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    print(np.allclose(session.run(None, dict(A=inputs["A"]))[0], expected, atol=1e-5))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems need a linker")
def test_nothing_is_needed_on_path_and_a_live_session_does_not_spoil_the_exit():
    assert run_python(PROGRAM.format("bitmill.onnx.register(options)"), PATH="") == "True"


def test_it_registers_in_a_python_without_memfd_create():
    register = "import os; vars(os).pop('memfd_create', None); bitmill.onnx.register(options)"
    assert run_python(PROGRAM.format(register)) == "True"


def test_a_written_library_works_only_where_it_was_activated(tmp_path):
    load = f"options.register_custom_ops_library(bitmill.onnx.write_library({str(tmp_path)!r}))"
    assert run_python(PROGRAM.format(load)) == "True"
    with pytest.raises(Exception, match=r"has called bitmill\.onnx\.write_library"):
        ort_oracle.options().register_custom_ops_library(str(next(tmp_path.iterdir())))


def test_the_linked_library_of_other_systems(tmp_path, monkeypatch):
    for triple in ("arm64-apple-darwin", "x86_64-apple-darwin", "x86_64-pc-windows-msvc"):
        assert b"RegisterCustomOps" in library.linkable_object(triple)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        patch.setattr(library.importlib.util, "find_spec", lambda name: None)
        with pytest.raises(OSError, match="pip install ziglang"):
            library.linked()
    try:
        (path := tmp_path / library.file_name("hook")).write_bytes(library.linked())
    except OSError:
        pytest.skip("there is no linker here")
    assert ctypes.c_void_p.in_dll(ctypes.CDLL(str(path)), library.POINTER).value is None
    patched = "from bitmill.onnx import library; library.build = library.linked; bitmill.onnx.register(options)"
    assert run_python(PROGRAM.format(patched), BITMILL_CACHE_DIR=str(tmp_path)) == "True"
