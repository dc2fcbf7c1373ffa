import manual
import numpy as np
import onnx
from calibrating import write_text
from ort_oracle import nbits_case, one_node
from serving import serving
from support import error
from tiny_model import write_model

import bitmill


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


def test_the_quantizing_page(tmp_path, monkeypatch, one_thread):
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "float-model", max_position_embeddings=64)
    write_text(tmp_path / "text.txt")
    assert 3.4 < manual.run(*manual.examples("docs/quantizing.md"))["report"].bits_per_weight <= 3.5


def test_the_answers_page(tmp_path):
    model = str(write_model(tmp_path))
    blocks = (
        block.replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', repr(model))
        for block in manual.examples("docs/answers.md")
    )
    names = manual.run(*blocks)
    assert names["verdict"] in ("Yes", "No") and names["call"].arguments["city"] in ("Oslo", "Rome")


def test_the_serving_page(tmp_path):
    with serving({"HuggingFaceTB/SmolLM2-135M-Instruct": bitmill.load(write_model(tmp_path))}) as clients:
        names = manual.run(manual.examples("docs/serving.md")[0].replace("http://127.0.0.1:8080", clients.url))
    assert names["answer"].usage.completion_tokens == 20
