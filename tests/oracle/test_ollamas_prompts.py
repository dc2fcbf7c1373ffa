"""Stores that Ollama writes, and the prompts that it makes. OLLAMA names its program."""

import os
import socket
import subprocess

import httpx
import pytest
from gguf_files import write_llama
from ollama_chats import CHATS, GO_TEMPLATES, prompt_of
from tiny_model import random_tensors

import bitmill

pytestmark = pytest.mark.skipif("OLLAMA" not in os.environ, reason="needs Ollama")
# Where the prompts differ only in that Go escapes <, > and & in JSON.
RENDERERS = {"qwen3-coder": "qwen3-coder", "qwen3.5": "qwen3.5", "glm-4.7": "glm-4.7", "olmo3.1": "olmo3"}
MODELFILES = {name: f'TEMPLATE """{source}"""' for name, source in GO_TEMPLATES.items()}
MODELFILES |= {name: f"RENDERER {name}\nPARSER {parser}" for name, parser in RENDERERS.items()}


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ollama")
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {"HOME": str(folder), "OLLAMA_MODELS": str(folder / "store"), "OLLAMA_HOST": host}
    environment["OLLAMA_NO_CLOUD"] = "1"
    tensors = random_tensors()
    keys = {
        "llama.context_length": 8192,
        "llama.feed_forward_length": len(tensors["model.layers.0.mlp.up_proj.weight"]),
    }
    keys |= {"tokenizer.chat_template": None, "tokenizer.ggml.merges": ["a b"], "tokenizer.ggml.bos_token_id": 256}
    write_llama(folder / "a.gguf", tensors, metadata=keys)
    with subprocess.Popen([os.environ["OLLAMA"], "serve"], env=environment, stderr=subprocess.DEVNULL) as server:
        try:
            client = httpx.Client(base_url=f"http://{host}", transport=httpx.HTTPTransport(retries=6), timeout=60)
            client.get("/")
            for name, lines in MODELFILES.items():
                (folder / "Modelfile").write_text(f"FROM a.gguf\n{lines}\n", encoding="utf-8")
                command = [os.environ["OLLAMA"], "create", name]
                subprocess.run(command, env=environment, cwd=folder, check=True, capture_output=True)
            yield client, environment["OLLAMA_MODELS"]
        finally:
            server.terminate()


@pytest.mark.parametrize("name", MODELFILES)
def test_the_prompt_is_ollamas(ollama, name, monkeypatch):
    client, store = ollama
    monkeypatch.setenv("OLLAMA_MODELS", store)
    model = bitmill.load(f"ollama:{name}")
    compared = 0
    for chat, (messages, tools) in CHATS.items():
        named = [each | {"tool_name": "weather"} if each["role"] == "tool" else each for each in messages]
        for think in (None, True, False):
            request = {"model": name, "messages": named, "tools": tools, "think": think, "_debug_render_only": True}
            answer = client.post("/api/chat", json=request).json()
            if "does not support" in answer.get("error", ""):
                continue
            expected = answer["_debug_info"]["rendered_template"]
            for character in "<>&" * (name in RENDERERS):
                expected = expected.replace(f"\\u{ord(character):04x}", character)
            assert prompt_of(model, chat, think) == expected
            compared += 1
    assert compared >= 4
