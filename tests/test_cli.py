import json
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file


def bitmill(*arguments, stdin="", **environment):
    command = [sys.executable, "-m", "bitmill", *map(str, arguments)]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | environment
    return subprocess.run(command, env=environment, input=stdin, capture_output=True, encoding="utf-8")


@pytest.fixture
def folder(tmp_path):
    shapes = {"embed.weight": (50, 64), "a.weight": (128, 64), "b.weight": (128, 64), "c.weight": (40, 96)}
    rng = np.random.default_rng(0)
    tensors = {name: rng.standard_normal(shape).astype(ml_dtypes.bfloat16) for name, shape in shapes.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    return tmp_path


def test_bench_reports_each_distinct_shape(folder):
    done = bitmill("bench", folder, "--bits", "2", "--threads", "1", "--json")
    report = json.loads(done.stdout)
    assert report["threads"] == 1
    assert [(layer["shape"], layer["count"]) for layer in report["layers"]] == [([128, 64], 2), ([40, 96], 1)]
    for layer in report["layers"]:
        assert 0 < layer["kernel_error"] < 0.015
        assert 0.25 < layer["quantization_error"] < 0.4
        assert layer["bits_per_weight"] == 2 + 18 / 32
        assert layer["decode"]["over_onnxruntime"] > 0
    assert "ruins" in done.stderr


def test_bench_prints_a_table(folder):
    done = bitmill("bench", folder, "--bits", "8")
    assert "128x64" in done.stdout
    assert "ruins" not in done.stderr


def test_bench_shows_a_layer_of_experts(tmp_path):
    shapes = {"w1": (96, 64), "w3": (96, 64), "w2": (64, 96)}
    names = {f"model.layers.0.mlp.experts.{e}.{part}.weight": shape for e in range(4) for part, shape in shapes.items()}
    rng = np.random.default_rng(0)
    tensors = {name: rng.standard_normal(s, np.float32) for name, s in (names | {"q.weight": (64, 64)}).items()}
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"num_experts_per_tok": 3}')
    dense, experts = json.loads(bitmill("bench", tmp_path, "--json").stdout)["layers"]
    assert (dense["shape"], experts["shape"], experts["layer"]) == ([64, 64], [4, 96, 64], "experts, top 3")
    assert 0 < experts["kernel_error"] < 0.03
    assert experts["prefill"]["over_onnxruntime"] > 0


def test_info():
    lines = dict(line.split(":", 1) for line in bitmill("info", BITMILL_NUM_THREADS="3").stdout.splitlines())
    assert lines["Threads"].strip() == "3"
    assert os.environ["BITMILL_CACHE_DIR"] in lines["Kernel cache"]


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        (["info"], {"BITMILL_TARGET": "mmx"}, "BITMILL_TARGET is 'mmx'"),
        (["info"], {"BITMILL_NUM_THREADS": "many"}, "BITMILL_NUM_THREADS is 'many'"),
        (["info"], {"BITMILL_CACHE_DIR": __file__}, "which is a file"),
        (["bench", "./[red]missing"], {}, "no file or folder './[red]missing'"),
        (["bench", "nobody/nothing"], {}, "'nobody/nothing'"),
        (["bench", "{}", "--bits", "11"], {}, "bits must be"),
        (["bench", "{}", "--bits", "8", "--kernel", "lut"], {}, "1 to 4 bits"),
        (["bench", "{}", "--threads", "0"], {}, "threads must be from 1"),
        (["bench", __file__], {}, "is not a .gguf, .safetensors or .onnx file"),
    ],
)
def test_errors_are_one_message(folder, arguments, environment, message):
    done = bitmill(*(argument.format(folder) for argument in arguments), **environment)
    assert done.returncode == 1
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == 1
