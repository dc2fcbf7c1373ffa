"""A float ONNX model's matrices are quantized, and stock ONNX Runtime runs the result."""

import numpy as np
import onnx
import onnxruntime
import ort_oracle
import pytest
from onnx import helper
from onnx_nets import Net
from ort_oracle import value_info
from support import error, gaussian

import bitmill


def float_model(dtype=np.float32):
    net = Net(x=gaussian(np.random.default_rng(1), 3, 50).astype(dtype), ids=np.array([1, 2, 3]))

    def floats(*shape):
        return (net.floats(*shape) / 8).astype(dtype)

    y = net("Gemm", net("MatMul", "x", floats(50, 64)), floats(96, 64), floats(96), transB=1)
    rows = net("Gather", floats(40, 96), "ids")
    tied = net("MatMul", net("Add", y, rows), net("Transpose", net.constants[-1].name))
    scaled = net("Gemm", tied, floats(40, 64), alpha=2.0)
    y = net("MatMul", net("MatMul", scaled, floats(64, 64)), net.constants[-1].name)
    model = net.model(narrow := net("MatMul", y, floats(64, 4)))
    model.graph.output[0].CopyFrom(value_info(narrow, np.zeros((), dtype)))
    return model, net.feed


def run(path, feed):
    return onnxruntime.InferenceSession(path, ort_oracle.options()).run(None, feed)[0]


@pytest.mark.parametrize(("bits", "most"), [(None, 0.03), (4, 0.3)])
@pytest.mark.parametrize(("dtype", "is_external"), [(np.float32, True), (np.float16, False)])
def test_each_kind_of_product(tmp_path, bits, most, dtype, is_external):
    model, feed = float_model(dtype)
    source, output = tmp_path / "float.onnx", tmp_path / "new" / "model.onnx"
    onnx.save(model, source, save_as_external_data=is_external, size_threshold=0)
    expected = run(source, feed)
    report = bitmill.quantize_model(source, output, bits=bits)
    assert report.nbytes == sum(file.stat().st_size for file in output.parent.iterdir())
    assert 0 < error(run(output, feed), expected) < most
    graph = onnx.load(output).graph
    assert sorted(node.op_type for node in graph.node) == ["Add", "Gather", "Gemm", "MatMul", *["MatMulNBits"] * 5]
    assert len(graph.initializer) == 4 + 2 * 4
    assert {each.bits for each in bitmill.load_weights(output).values() if hasattr(each, "bits")} == {bits or 8}


def test_a_decoder_with_branches_gets_four_bits(tmp_path):
    net = Net(past=gaussian(np.random.default_rng(1), 3, 64), first=np.array(True))
    net("Identity", net.floats(64, 32), outputs=["unused"])

    def branch(name):
        product = helper.make_node("MatMul", ["past", net.constants[0].name], [name])
        return helper.make_graph([product], name, [], [value_info(name, np.float32(0))])

    net.nodes.clear()
    onnx.save(net.model(net("If", "first", then_branch=branch("a"), else_branch=branch("b"))), tmp_path / "float.onnx")
    assert bitmill.quantize_model(tmp_path / "float.onnx", tmp_path / "small.onnx").bits_per_weight == 5
    assert 0 < error(run(tmp_path / "small.onnx", net.feed), run(tmp_path / "float.onnx", net.feed)) < 0.2


def test_refusals_lose_nothing(tmp_path):
    onnx.save(float_model()[0], source := tmp_path / "float.onnx")
    bitmill.quantize_model(source, small := tmp_path / "small.onnx")
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    for model, output, options, message in [
        (source, "folder", {}, "ends in .onnx"),
        (source, "other.onnx", {"bits": 3}, "bits of 2, 4, 8"),
        (source, "other.onnx", {"calibrate": True}, "only be rounded"),
        (source, "float.onnx", {"overwrite": True}, "part of the float model"),
        (source, "small.onnx", {}, "--overwrite"),
        (small, "other.onnx", {}, "quantized already"),
    ]:
        with pytest.raises((ValueError, FileExistsError), match=message):
            bitmill.quantize_model(model, tmp_path / output, **options)
    bitmill.quantize_model(source, small, overwrite=True)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before
