import dataclasses
import json
import os
import re
import subprocess
import sys
import threading
from importlib.metadata import version

import ml_dtypes
import numpy as np
import pytest
from calibrating import write_text
from commands import bitmill
from safetensors.numpy import save_file
from scripting import script
from tiny_model import write_model

from bitmill import load
from bitmill.cli import prompts
from bitmill.cli.bench import command, timing
from bitmill.cli.bench.layers import Measurement, Speed
from bitmill.cli.run import run
from bitmill.cli.terminal import printable

DEFAULTS = {"temperature": 0.7, "top_p": 0.9, "seed": 0}  # For one answer of a model that names no sampling.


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


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "tiny")


def test_run_takes_an_argument_or_a_pipe(model):
    expected = printable(load(model).generate("Héllo", max_tokens=40, temperature=1, seed=3)) + "\n"
    flags = ("--max-tokens", 40, "--temperature", 1, "--seed", 3)
    for done in (bitmill("run", model, "Héllo", *flags), bitmill("run", model, *flags, stdin="\ufeffHéllo")):
        assert done.stdout == expected
        assert "a second" in done.stderr
        assert "bits per weight" in done.stderr


def test_a_models_output_cannot_steer_the_terminal(model, monkeypatch, capsys):
    said = list("\x1b]0;x\x07\x9b2J\r[red]:smile:\n\t東".encode())
    script(scripted := load(model), said)
    monkeypatch.setattr("bitmill.cli.options.load_model", lambda *_: scripted)
    run(str(model), "Hi", max_tokens=len(said), stdin=False)
    assert capsys.readouterr().out == "\ufffd]0;x\ufffd\ufffd2J[red]:smile:\n\t東\n"


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_chat_keeps_its_cache_between_turns(model):
    keyboard, terminal = os.openpty()
    os.write(keyboard, b"One " * 40 + b"\n" + b"x" * 900 + b"\nTwo\n\x04")
    command = [sys.executable, "-m", "bitmill", "run", model, "--max-tokens", "3", "--system", "Be brief."]
    done = subprocess.run(command, stdin=terminal, capture_output=True, encoding="utf-8", timeout=100)
    first, second = map(int, re.findall(r"Prompt: (\d+)", done.stderr))
    assert done.returncode == 0
    assert "context is 700" in done.stderr
    assert first > 190
    assert second < 40


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_chat_takes_a_long_line_and_outlasts_its_context(tmp_path):
    keyboard, terminal = os.openpty()
    command = [
        sys.executable,
        "-m",
        "bitmill",
        "run",
        write_model(tmp_path, max_position_embeddings=5100),
        "--max-tokens",
        "3",
    ]
    with subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as chat:
        assert "Type a message" in chat.stderr.readline()
        while chat.stderr.read(1) != ">":
            pass
        threading.Thread(
            target=os.write, args=(keyboard, b"a" * 5000 + b"\r" + b"b" * 200 + b"\r\x04"), daemon=True
        ).start()
        notes = chat.communicate(timeout=100)[1]
    assert re.findall(r"Prompt: (\d+)", notes) == ["5019", "213"]
    assert "no longer sees the oldest 2 messages" in notes


def test_piped_text_goes_before_the_question_and_the_count_is_of_what_was_printed(model):
    done = bitmill("run", model, "Why?", "--max-tokens", 9, stdin="A report.\r\n")
    assert done.stdout == printable(load(model).generate("A report.\n\nWhy?", max_tokens=9, **DEFAULTS)) + "\n"
    assert "Prompt: 34 tokens" in done.stderr
    assert "Answer: 9 tokens" in done.stderr


def test_a_slow_pipe_is_waited_for_with_a_note(monkeypatch):
    def on_note(text, style):
        notes.append(text)
        os.write(writing, b"Late.")
        os.close(writing)

    (reading, writing), notes = os.pipe(), []
    monkeypatch.setattr(sys, "stdin", os.fdopen(reading))
    monkeypatch.setattr(prompts, "_SECONDS_BEFORE_NOTE", 0.05)
    monkeypatch.setattr(prompts.terminal, "note", on_note)
    assert prompts.given_prompt("Why?", None) == "Late.\n\nWhy?" and "--no-stdin" in notes[0]


def test_an_endless_pipe_is_refused(monkeypatch):
    reading, writing = os.pipe()
    os.write(writing, bytes(4000))
    monkeypatch.setattr(sys, "stdin", os.fdopen(reading))
    monkeypatch.setattr(prompts, "_MAX_BYTES", 1000)
    with pytest.raises(ValueError, match="too long"):
        prompts.given_prompt("Why?", None)
    os.close(writing)


def test_run_goes_on_until_the_answer_ends(model, capsys):
    run(str(model), "Hi", ignore_eos=True, as_json=True, stdin=False)
    done = json.loads(capsys.readouterr().out)
    assert done["prompt_tokens"] + len(done["token_ids"]) == 701


def test_the_version_and_an_early_interrupt(tmp_path):
    assert bitmill("--version").stdout == f"bitmill {version('bitmill')}\n"
    (tmp_path / "typer.py").write_text("raise KeyboardInterrupt")
    done = bitmill("info", PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]))
    assert (done.returncode, done.stderr) == (130, "")


def test_quantize_then_inspect_score_and_bench(model, tmp_path):
    saved, text = tmp_path / "saved", tmp_path / "text.txt"
    assert "ruins" in bitmill("quantize", model, "-o", saved, "--bits", 2).stderr
    assert "--overwrite" in bitmill("quantize", model, "-o", saved).stderr
    assert re.search(r"0\.up +bitmill +160 x 96 +2\.50", bitmill("info", saved).stdout)
    assert json.loads(bitmill("bench", saved, "--json").stdout)["layers"][0]["quantization_error"] is None

    scores = []
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n")):
        text.write_text("A line of téxt.\n" * 70, encoding=encoding, newline=newline)
        scores.append(json.loads(bitmill("perplexity", saved, text, "--json").stdout))
    assert scores[0] == scores[1]
    assert scores[0]["windows"] == 2
    for content, message in ((b"Short.", "needs 512 tokens"), ("Wide".encode("utf-16"), "not UTF-8")):
        text.write_bytes(content)
        assert message in bitmill("perplexity", saved, text).stderr


def test_calibrated_quantize_reports_and_runs(tmp_path, one_thread):
    source, text = write_model(tmp_path / "source", max_position_embeddings=64), write_text(tmp_path / "text.txt")
    done = bitmill(
        "quantize", source, "-o", tmp_path / "out", "--calibration", text, "--bits-per-weight", 4, "--seed", 1
    )
    assert re.search(r"MB, at (3\.9\d|4\.00) bits per weight", done.stderr)
    assert re.search(r"perplexity [\d.]+ against the float model's [\d.]+, and KL divergence 0\.\d+", done.stdout)
    assert re.search(r"Same top token\nyour text +\d+ +0\.\d+.*\nprose ", done.stdout)
    assert bitmill("run", tmp_path / "out", "Hi", "--max-tokens", 3).returncode == 0
    refused = bitmill("quantize", source, "-o", tmp_path / "other", "--calibrate", "--bits-per-weight", 1.5)
    assert refused.returncode == 1 and refused.stderr.startswith("Error: This model cannot fit 1.5 bits")


def test_a_pipe_gets_plain_text_or_json(model):
    settings = {"max_tokens": 4, "logit_bias": {ord("*"): 100}, "ignore_eos": True}
    flags = ("--max-tokens", 4, "--logit-bias", "42=100", "--ignore-eos", "--no-think", "--template-arg", "a=[1]")
    assert bitmill("run", model, "Hi", *flags, FORCE_COLOR="1").stdout == "****\n"
    found = json.loads(bitmill("run", model, "Hi", *flags, "--json").stdout)
    assert found == dataclasses.asdict(load(model).complete("Hi", **settings))


def test_noise_is_not_shown_as_a_figure():
    assert timing.spread([9, 10, 10, 10, 11, 10, 500]) == pytest.approx(0.05)
    assert timing.spread_of_ratio([1, 2, 4], [3, 6, 12]) == 0
    steady, noisy = Speed(2e-6, 3, None, 0.02, 0.5, None), Speed(0.004, 5, 2, 0.4, 0.01, 0.03)
    row = command._row(Measurement("a", (4, 4), 1, "dot", steady, noisy, 0, 0, 4))
    assert row[2:8] == ["2\n±2%", "noisy", "-", "noisy", "5.0x\n±1%", "2.0x\n±3%"]
