import manual
import numpy as np
import onnx
from ort_oracle import nbits_case, one_node
from support import error


def test_the_readme():
    assert manual.run(*manual.examples("README.md"))["y"].shape == (8, 4096)


def test_the_api_page():
    assert "moe" in manual.run(*manual.examples("docs/api.md"))


def test_the_onnx_page(tmp_path, monkeypatch):
    inputs, attributes, expected = nbits_case(np.random.default_rng(0), 2, 8, 32, 32, 3)
    monkeypatch.chdir(tmp_path)
    onnx.save(one_node("MatMulNBits", inputs, ["A"], **attributes), "model.onnx")
    names = manual.run(*(block for block in manual.examples("docs/onnx.md") if "genai" not in block))
    assert error(names["session"].run(None, {"A": inputs["A"]})[0], expected) < 2e-6
