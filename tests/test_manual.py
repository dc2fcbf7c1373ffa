import re
import shlex
import sys
from pathlib import Path

import manual
import numpy as np
import onnx
import pytest
import summary
import typer
from calibrating import write_text
from onnx_nets import Net
from ort_oracle import nbits_case, one_node
from serving import serving
from starlette.testclient import TestClient
from support import error
from tiny_model import write_model
from towers import picture, write_seeing_model
from typer.testing import CliRunner

import bitmill
from bitmill.cli import prompts
from bitmill.cli.app import app
from bitmill.server import hosting


@pytest.fixture
def onnx_case(tmp_path, monkeypatch):
    inputs, attributes, expected = nbits_case(np.random.default_rng(0), 2, 8, 32, 32, 3)
    monkeypatch.chdir(tmp_path)
    onnx.save(one_node("MatMulNBits", inputs, ["A"], **attributes), "model.onnx")
    return {"A": inputs["A"]}, expected


def test_the_readme(tmp_path, onnx_case):
    names = manual.run(*manual.examples("README.md", model=write_model(tmp_path / "tiny")))
    assert names["y"].shape == (8, 4096)
    assert error(names["session"].run(None, onnx_case[0])[0], onnx_case[1]) < 2e-6


def test_the_api_page():
    assert "moe" in manual.run(*manual.examples("docs/api.md"))


def test_the_onnx_page(onnx_case):
    names = manual.run(*(block for block in manual.examples("docs/onnx.md") if "genai" not in block))
    assert error(names["session"].run(None, onnx_case[0])[0], onnx_case[1]) < 2e-6


@pytest.mark.skipif(sys.platform != "linux", reason="compiles only there")
def test_the_onnx_pages_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = Net(x=np.ones((1, 32), np.float32))
    onnx.save(net.model(net("MatMul", "x", net.floats(32, 32))), "model.onnx")
    for command in manual.examples("docs/onnx.md", "sh"):
        assert CliRunner().invoke(app, shlex.split(command)[1:], catch_exceptions=False).exit_code == 0
    assert set(re.findall(r"^\| `(\w+\.(?:onnx|bitmill|so))`", manual.text_of("docs/onnx.md"), re.MULTILINE)) == {
        file.name for file in Path("compiled").iterdir()
    }


def test_the_quantizing_page(tmp_path, monkeypatch, one_thread):
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "float-model", max_position_embeddings=64)
    write_text(tmp_path / "text.txt")
    assert 3.4 < manual.run(*manual.examples("docs/quantizing.md"))["report"].bits_per_weight <= 3.5


def test_the_answers_page(tmp_path):
    names = manual.run(*manual.examples("docs/answers.md", model=write_model(tmp_path)))
    assert names["verdict"] in ("Yes", "No") and names["call"].arguments["city"] in ("Oslo", "Rome")


def test_the_images_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture(90, 60).save("photo.jpg")
    folder = write_seeing_model(tmp_path / "seeing")
    assert manual.run(*manual.examples("docs/images.md", model=folder))["model"].loaded.vision.nbytes
    (command,) = manual.examples("docs/images.md", "sh")
    words = shlex.split(re.sub(r"[\w-]+/[\w.-]+", "seeing", command))[1:]
    assert CliRunner().invoke(app, [*words, "--no-stdin", "--max-tokens", "3"], catch_exceptions=False).exit_code == 0


def test_the_serving_page(tmp_path):
    with serving({"HuggingFaceTB/SmolLM2-135M-Instruct": bitmill.load(write_model(tmp_path))}) as clients:
        names = manual.run(manual.examples("docs/serving.md")[0].replace("http://127.0.0.1:8080", clients.url))
    assert names["answer"].usage.completion_tokens == 20


@pytest.mark.parametrize("page", ["README.md", "docs/commands.md", "docs/quantizing.md", "docs/serving.md"])
def test_the_commands(page, tmp_path, monkeypatch, one_thread):
    """With a tiny model for each that is named. A chat gets one message, and a server one request."""

    def serve(application, listener):
        assert TestClient(application, base_url="http://127.0.0.1").get("/v1/models").json()["data"]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hosting, "run", serve)
    monkeypatch.setattr("bitmill.cli.bench.timing._SAMPLE_SECONDS", 0)
    monkeypatch.setattr("bitmill.cli.bench.timing.wait_for_quiet", lambda: None)
    monkeypatch.setattr(prompts, "given_prompt", lambda argument, _: argument or "Hi")
    monkeypatch.setenv("OLLAMA_MODELS", "none")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "none")
    write_model(tmp_path / "MODEL", max_position_embeddings=96)
    write_text(tmp_path / "text.txt")
    commands = re.findall(r"(?:^|[&|] )bitmill (.*)", "".join(manual.examples(page, "sh")), re.MULTILINE)
    assert commands
    for command in commands:
        words = shlex.split(re.sub(r"[\w-]+/[\w.-]+", "MODEL", command), comments=True)
        words += {"serve": ["--port", "0"], "quantize": ["--overwrite"]}.get(words[0], [])
        assert CliRunner().invoke(app, words, catch_exceptions=False).exit_code == 0, command


@pytest.mark.parametrize("page", manual.PAGES)
def test_links_flags_and_files_exist(page):
    text = manual.text_of(page)
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        path = (manual.ROOT / page).parent / (target or Path(page).name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
    group = typer.main.get_command(app)
    parameters = [parameter for command in (group, *group.commands.values()) for parameter in command.params]
    flags = {flag for each in parameters for flag in (*each.opts, *each.secondary_opts)} | {"--help", "--write"}
    assert set(re.findall(r"`(--[a-z_-]+)", text)) <= flags | {"--extra_options"}  # Of genai's builder.
    for file in re.findall(r"`([\w/]+/\w+\.py)`", text):
        assert (manual.ROOT / file).exists() or (manual.ROOT / "src/bitmill" / file).exists(), file


@pytest.mark.parametrize("page", summary.TABLES)
def test_the_tables_are_those_of_the_results(page):
    assert summary.filled(page) == manual.text_of(page)
