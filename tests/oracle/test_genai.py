"""A real model, exported by onnxruntime-genai's builder."""

import os
import subprocess
import sys

import c_host
import manual
import numpy as np
import onnx
import onnxruntime
import onnxruntime_genai as og
import ort_oracle
import pytest
from ort_sessions import hooked
from support import error, same_bits

import bitmill
from bitmill.checkpoints.store.hub import locate


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path, source = tmp_path_factory.mktemp("genai") / "folder", locate("HuggingFaceTB/SmolLM2-135M-Instruct")
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", source, "-p", "int4", "-e", "cpu"]
    subprocess.run([*builder, "-o", path, "-c", path / "cache", "--extra_options", "hf_token=false"], check=True)
    return path


def test_float_logits_match_stock_and_genai_answers(folder, monkeypatch):
    exact = onnx.load(folder / "model.onnx")
    for attribute in (attribute for node in exact.graph.node for attribute in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0
    stock, options = onnxruntime.InferenceSession(exact.SerializeToString()), ort_oracle.options()
    bitmill.onnx.register(options, kernel="float")
    feed = {"input_ids": np.arange(1000, 1040)[None], "attention_mask": np.ones((1, 40), np.int64)}
    feed |= {i.name: np.zeros((1, 3, 0, 64), np.float32) for i in stock.get_inputs() if "past" in i.name}
    ours = onnxruntime.InferenceSession(folder / "model.onnx", options)
    assert error(ours.run(["logits"], feed)[0], expected := stock.run(["logits"], feed)[0]) < 1e-4
    loaded = bitmill.load(folder, kernel="float")
    assert error(loaded.logits(feed["input_ids"][0]), expected[0]) < 1e-3
    assert "Paris" in loaded.generate("What is the capital of France?", max_tokens=20)

    monkeypatch.chdir(folder.parent)
    model = manual.run(*(block for block in manual.examples("docs/onnx.md") if "genai" in block))["model"]
    left = [each.operator for each in bitmill.onnx.placements() if not each.kernel]
    assert sorted(left) == ["Cast", "Cast", "Gather", "ReduceSum", "Shape", "Sub"]

    tokenizer, parameters = og.Tokenizer(model), og.GeneratorParams(model)
    parameters.set_search_options(max_length=40)
    generator = og.Generator(model, parameters)
    generator.append_tokens(
        tokenizer.encode("<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n")
    )
    while not generator.is_done():
        generator.generate_next_token()
    assert "Paris" in tokenizer.decode(generator.get_sequence(0))


@pytest.mark.skipif("ORT_INCLUDE" not in os.environ, reason="needs ONNX Runtime's headers")
def test_a_program_in_c_gets_the_bits_of_register(folder, tmp_path):
    bitmill.onnx.compile(folder / "model.onnx", tmp_path / "compiled")
    run = c_host.run(c_host.build(tmp_path), tmp_path / "compiled", 20, 4, tmp_path / "logits")
    assert {"model.bitmill", "libbitmill_provider.so"} < run.mapped
    assert not [name for name in run.mapped if "python" in name.lower() or "llvm" in name.lower()]

    registered = onnxruntime.InferenceSession(folder / "model.onnx", hooked())
    feed = {"input_ids": np.arange(100, 124)[None], "attention_mask": np.ones((1, 24), np.int64)}
    feed |= {each.name: np.zeros((1, 3, 0, 64), np.float32) for each in registered.get_inputs()[2:]}
    expected = registered.run(["logits"], feed)[0][0, 19:]
    assert same_bits(np.fromfile(tmp_path / "logits", np.float32).reshape(expected.shape), expected)
