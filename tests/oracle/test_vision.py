"""Models that see: beside transformers, through llama.cpp's and Ollama's converters, and a real one."""

import json
import os
import socket
import subprocess

import httpx
import numpy as np
import pytest
import torch
from commands import bitmill as command
from PIL import Image
from record_towers import their_inputs, their_logits
from serving import serving
from support import error
from test_converter import convert
from towers import (
    TAIL,
    TOWERS,
    base64_of,
    logits_after,
    picture,
    read_golden,
    sign,
    url_of,
    user,
    write_seeing_model,
    write_tower,
)
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

import bitmill
from bitmill.base.image_input import Size
from bitmill.checkpoints.gguf.file import Gguf
from bitmill.checkpoints.store.ollama import layers_of
from bitmill.checkpoints.towers.gguf import from_gguf
from bitmill.engine.vision.tower_runner import TowerRunner
from bitmill.graph.packing import Packing

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What does the text say?"
SHAPES = [(1, 1), (3, 50), (640, 480), (480, 640), (100, 100), (257, 255), (1080, 9000), (2000, 40), (33, 31)]
FEW_TOKENS = {"bits": 16, "max_image_tokens": 150}


@pytest.mark.parametrize("case", TOWERS)
def test_logits_are_those_of_transformers(case, tmp_path):
    folder = write_seeing_model(tmp_path, case)
    assert error(logits_after(bitmill.load(folder, bits=16)), their_logits(folder)) < 1e-3


@pytest.mark.parametrize("case", TOWERS)
def test_images_of_any_shape_are_scaled_and_cut_as_the_processor_does(case, tmp_path):
    folder = write_seeing_model(tmp_path, case)
    tower = bitmill.load(folder).loaded.vision.tower()
    for shape in SHAPES:
        image = picture(*shape)
        if case == "mistral3" and max(shape) > 80 * min(shape):  # Its processor fails on these.
            continue
        inputs, (text,) = their_inputs(AutoConfig.from_pretrained(folder), TOWERS[case]["image_processor"], [image])
        for theirs in ("<image_soft_token>", "<|image|>", "<|vision_start|>", "<|vision_end|>"):
            text = text.replace(theirs, "" if "vision" in theirs else "<pad>")
        assert tower.text_of(Size(*shape)) == text
        crops = tower.crops(image)
        assert [Size(crop.shape[1], crop.shape[0]) for crop in crops] == tower.crop_sizes(Size(*shape))
        if case in ("idefics3", "smolvlm", "gemma3", "mistral3"):  # The others come as patches.
            expected = inputs["pixel_values"].flatten(0, -4).permute(0, 2, 3, 1).numpy()
            assert np.allclose(np.array(crops) * tower.gain + tower.offset, expected, atol=1e-5)


def as_published(case, folder):
    """With the names of published files, and with the settings that a GGUF file leaves out at their usual values."""
    golden = read_golden(case)
    config = golden["config"]
    if case == "gemma3":
        shapes = golden["shapes"].items()
        golden["shapes"] = {name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in shapes}
    if case in ("idefics3", "smolvlm"):
        config["text_config"]["architectures"] = ["LlamaForCausalLM"]
    if case == "qwen2_5_vl":
        config["vision_config"]["window_size"] = 112
    if case == "gemma4_unified":
        config["audio_config"] = {"audio_embed_dim": 8}
    write_tower(folder, golden, case)
    left_out = ("max_soft_tokens", "size") if case.startswith(("qwen", "gemma4")) else ()
    settings = {key: value for key, value in TOWERS[case]["image_processor"].items() if key not in left_out}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    convert(*(as_published(case, root / case) for case in TOWERS))
    return root


@pytest.mark.parametrize("case", TOWERS)
def test_a_gguf_file_with_its_mmproj_gives_what_safetensors_do(case, converted):
    folder = converted / case
    assert not list(folder.glob("refusal.txt")), (folder / "refusal.txt").read_text()
    expected = logits_after(bitmill.load(folder, **FEW_TOKENS))
    assert error(logits_after(bitmill.load(folder / "model.gguf", **FEW_TOKENS)), expected) < 1e-3


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    home = tmp_path_factory.mktemp("ollama")
    environment = os.environ | {"OLLAMA_HOST": host, "OLLAMA_MODELS": str(home / "store"), "HOME": str(home)}
    environment |= {"OLLAMA_NO_CLOUD": "1"}
    with subprocess.Popen([os.environ["OLLAMA"], "serve"], env=environment, stderr=subprocess.DEVNULL) as server:
        try:
            httpx.Client(transport=httpx.HTTPTransport(retries=6), trust_env=False).get(f"http://{host}")
            yield environment
        finally:
            server.terminate()


@pytest.mark.parametrize("case", ["gemma3", "gemma4", "gemma4-large", "mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_a_tower_that_ollama_converted_gives_the_same_features(case, ollama, tmp_path):
    """Its converter keeps the tower in the model's file, in float16."""
    folder = as_published(case, tmp_path / "model")
    model = bitmill.load(folder, **FEW_TOKENS).loaded
    (tmp_path / "Modelfile").write_text("FROM model\n")
    done = subprocess.run([os.environ["OLLAMA"], "create", case], env=ollama, cwd=tmp_path, capture_output=True)
    assert not done.returncode, done.stderr[-300:]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OLLAMA_MODELS", ollama["OLLAMA_MODELS"])
        file = Gguf(layers_of(f"ollama:{case}")["model"])
    theirs = from_gguf(file, model.vision.source.text, FEW_TOKENS["max_image_tokens"])
    graph = theirs.graph()
    runner = TowerRunner(theirs.tower, graph, Packing(graph, theirs.tensors, compiles=False).whole())
    assert error(features_of(runner), features_of(model.vision.runner())) < 3e-3


def features_of(runner):
    work = runner.encode(runner.tower.crops(picture(131, 77))[0])
    try:
        while True:
            next(work)
    except StopIteration as done:
        return done.value


@torch.no_grad()
def test_a_real_model_unquantized_gives_the_logits_of_transformers():
    image = sign("PURPLE MONKEY", (900, 200))
    processor = AutoProcessor.from_pretrained(SMOL_VLM)
    chat = [user(image, QUESTION)]
    inputs = processor(text=processor.apply_chat_template(chat, add_generation_prompt=True), images=[image])
    ids = torch.tensor([inputs["input_ids"][0] + TAIL])
    theirs = AutoModelForImageTextToText.from_pretrained(SMOL_VLM, dtype=torch.float32)
    expected = theirs(ids, pixel_values=torch.tensor(np.array(inputs["pixel_values"]))).logits[0, -len(TAIL) - 1 : -1]
    assert error(logits_after(bitmill.load(SMOL_VLM, bits=16), chat), expected.numpy()) < 1e-3


def test_a_real_model_reads_a_picture_every_way_in(tmp_path):
    """Each way gets other words, so that no cache can answer. One is a photo that a phone has stored on its side."""

    def reads(words, answer):
        assert words.lower() in answer.lower()

    exif = Image.Exif()
    exif[0x0112] = 6
    sign("GREEN APPLE", (900, 220)).rotate(90, expand=True).save(tmp_path / "a.jpg", exif=exif)
    done = command("run", SMOL_VLM, "--image", tmp_path / "a.jpg", "--temperature", 0, QUESTION, HF_HUB_OFFLINE="0")
    reads("GREEN APPLE", done.stdout)
    model = bitmill.load(SMOL_VLM)
    wide = {words: sign(words, (900, 220)) for words in ("PURPLE MONKEY", "OPEN DOOR", "COLD WATER", "TIGER LILY")}
    reads("PURPLE MONKEY", model.complete([user(wide["PURPLE MONKEY"], QUESTION)]).text)
    question = {"type": "text", "text": QUESTION}
    with serving({"vlm": model}) as clients:
        parts = [{"type": "image_url", "image_url": {"url": url_of(wide["OPEN DOOR"])}}, question]
        chat = {"model": "vlm", "messages": [{"role": "user", "content": parts}]}
        reads("OPEN DOOR", clients.openai.chat.completions.create(**chat, temperature=0).choices[0].message.content)
        source = {"type": "base64", "media_type": "image/png", "data": base64_of(wide["COLD WATER"])}
        parts[0] = {"type": "image", "source": source}
        answer = clients.anthropic.messages.create(**chat, max_tokens=30, extra_body={"temperature": 0})
        reads("COLD WATER", answer.content[0].text)
        message = {"role": "user", "content": QUESTION, "images": [base64_of(wide["TIGER LILY"])]}
        reads("TIGER LILY", clients.ollama.chat("vlm", [message], options={"temperature": 0}).message.content)
