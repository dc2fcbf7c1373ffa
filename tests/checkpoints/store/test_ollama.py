"""Models in Ollama's store, and files as its converter spells them."""

import json

import numpy as np
import pytest
from gguf_files import write_llama, write_store
from ollama_chats import CHATS, GO_TEMPLATES, prompt_of
from support import gaussian, same_bits
from tiny_model import random_tensors

import bitmill
from bitmill import FormatError
from bitmill.text.templates import formats

IDS = list(range(30, 90))


@pytest.fixture
def file(tmp_path):
    return write_llama(tmp_path / "a.gguf", random_tensors())


@pytest.fixture
def store(tmp_path, monkeypatch, file):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    return lambda *names, **layers: write_store(tmp_path / "store", *names, **{"model": file.read_bytes()} | layers)


def test_names(store, file):
    store("tiny", license="Free")
    store("tiny", "1B-q4", "someone", projector="unread")
    expected = bitmill.load(file).logits(IDS)
    for name in ("tiny", "tiny:latest", "someone/tiny:1b-Q4", "registry.ollama.test/library/tiny"):
        assert same_bits(bitmill.load(f"ollama:{name}").logits(IDS), expected)
    with pytest.raises(FileNotFoundError, match="name one of tiny:latest, someone/tiny:1B-q4"):
        bitmill.load("ollama:tiny:1B-q4")


def test_an_empty_store_and_a_missing_file(store):
    with pytest.raises(FileNotFoundError, match="Set OLLAMA_MODELS"):
        bitmill.load("ollama:tiny")
    store("tiny")["model"].unlink()
    with pytest.raises(FileNotFoundError, match="Pull the model again"):
        bitmill.load("ollama:tiny")


def test_its_parameters_and_messages_apply(store, file):
    earlier = [{"role": "user", "content": "One"}, {"role": "assistant", "content": "Two"}]
    parameters = json.dumps({"temperature": 1.5, "repeat_penalty": 1.3, "num_ctx": 4096})
    store("tiny", system="Count.", messages=json.dumps(earlier), params=parameters)
    ours, plain = bitmill.load("ollama:tiny"), bitmill.load(file)
    question = {"role": "user", "content": "Three"}
    settings = {"temperature": 1.5, "repetition_penalty": 1.3, "top_k": 40, "top_p": 0.9}
    for prompt, system in (("Three", "Count."), ([{"role": "system", "content": "Sing."}, question], "Sing.")):
        chat = [{"role": "system", "content": system}, *earlier, question]
        assert ours.generate(prompt, seed=1, max_tokens=30) == plain.generate(chat, seed=1, max_tokens=30, **settings)


@pytest.mark.parametrize(
    ("layers", "message"),
    [({"novel": "a"}, "kind 'novel'"), ({"params": '{"tfs_z": 2}'}, "tfs_z"), ({"messages": "[1]"}, "a role")],
)
def test_what_is_not_applied_is_refused(store, layers, message):
    store("tiny", **layers)
    with pytest.raises(FormatError, match=message):
        bitmill.load("ollama:tiny")


def test_a_digest_cannot_name_another_file(store):
    manifest = store("tiny")["manifest"]
    manifest.write_text(manifest.read_text().replace("sha256:", "../../"))
    with pytest.raises(FormatError, match="digest"):
        bitmill.load("ollama:tiny")


def test_which_template_is_taken(store, tmp_path):
    bare = write_llama(tmp_path / "b.gguf", random_tensors(), metadata={"tokenizer.chat_template": ""}).read_bytes()
    store("go", model=bare, template="Q: {{ .Prompt }} A:")
    store("both", template="Q: {{ .Prompt }} A:")
    store("passed", template="{{ .Prompt }}")
    assert prompt_of(bitmill.load("ollama:go")) == prompt_of(bitmill.load("ollama:both")) == "Q: Is it cold? A:"
    assert prompt_of(bitmill.load("ollama:passed")) == prompt_of(bitmill.load(tmp_path / "a.gguf"))


def test_without_any_template_a_chat_is_refused(store, tmp_path):
    bare = write_llama(tmp_path / "b.gguf", random_tensors(), metadata={"tokenizer.chat_template": ""}).read_bytes()
    store("novel", model=bare, config='{"renderer": "novel"}')
    model = bitmill.load("ollama:novel")
    with pytest.raises(ValueError, match="use raw"):
        model.generate("Hi")
    assert model.complete("Hi", raw=True, max_tokens=1).prompt_tokens < 4


@pytest.mark.parametrize(
    ("template", "chat", "think", "expected"),
    [
        ("turns", "exchange", None, "<s>Be brief.</s>Q: Is it cold?\nA: Yes.;Q: Why?\nA: "),
        ("roles", "question", None, "<user>\nIs it cold?</user>\n<model>\n"),
        ("tools", "question", False, "<user>Is it cold? /no_think\n<assistant>"),
        (
            "tools",
            "result",
            True,
            '<think>Look it up.</think><tool_call>{"name": "weather", "arguments": {"place":"Łódź","unit":"C"}}\n'
            "<result weather>-3\n<assistant>",
        ),
    ],
)
def test_go_templates(store, template, chat, think, expected):
    store("tiny", template=GO_TEMPLATES[template])
    assert prompt_of(bitmill.load("ollama:tiny"), chat, think).endswith(expected)


@pytest.mark.parametrize(
    "template", ["{{ if .Prompt }}", "{{ .Prompt | unheard_of }}", "{{ range 99999999999 }}x{{ end }}"]
)
def test_a_go_template_that_fails(store, template):
    store("tiny", template=template + " {{ .Prompt }}")
    with pytest.raises(FormatError, match="chat template failed"):
        bitmill.load("ollama:tiny").generate("Hi")


@pytest.mark.parametrize("renderer", formats.NAMES)
def test_a_renderer_shows_every_part_of_a_chat(store, renderer):
    store("tiny", config=json.dumps({"renderer": renderer}))
    model = bitmill.load("ollama:tiny")
    for chat, (messages, tools) in CHATS.items():
        prompt = prompt_of(model, chat, think=True)
        assert all(each["content"] in prompt for each in messages), prompt
        assert ("Tells it." in prompt, "Łódź" in prompt) == (bool(tools), chat in ("result", "after")), prompt


def test_gptoss_is_gpt_oss(tmp_path):
    rng = np.random.default_rng(0)
    tensors = {name: array for name, array in random_tensors().items() if "mlp" not in name and "o_proj" not in name}
    shapes = {"attn_out.weight": (96, 96), "attn_sinks": (4,), "ffn_gate_inp.weight": (3, 96)}
    shapes |= {f"ffn_{kind}_exps.weight": (3, 96, 96) for kind in ("gate", "up", "down")}
    extra = {f"blk.{n}.{name}": gaussian(rng, *shape) / 10 for n in range(2) for name, shape in shapes.items()}
    usual = {name.replace("_out.", "_output.").replace("sinks", "sinks.weight"): each for name, each in extra.items()}
    keys = {"llama.expert_used_count": 2, "llama.attention.sliding_window": 16, "llama.rope.scaling.factor": 32.0}
    keys["llama.rope.scaling.original_context_length"] = 64
    theirs = write_llama(tmp_path / "a.gguf", tensors, metadata=keys, extra=extra, architecture="gptoss")
    keys["llama.rope.scaling.type"] = "yarn"
    twin = write_llama(tmp_path / "b.gguf", tensors, metadata=keys, extra=usual, architecture="gpt-oss")
    assert same_bits(*(bitmill.load(path, bits=16).logits(IDS) for path in (theirs, twin)))


def test_gemma3_with_its_tower_and_without_its_template(tmp_path):
    rng = np.random.default_rng(0)
    norms = {"attn_q_norm": 24, "attn_k_norm": 24, "post_attention_norm": 96, "post_ffw_norm": 96}
    extra = {f"blk.{n}.{name}.weight": gaussian(rng, size) for n in range(2) for name, size in norms.items()}
    keys = {"llama.attention.sliding_window": 16, "llama.attention.sliding_window_pattern": 2}
    keys["llama.context_length"] = 131072

    def load(name, more_keys, towers):
        path = tmp_path / name
        write_llama(path, random_tensors(), metadata=keys | more_keys, extra=extra | towers, architecture="gemma3")
        return bitmill.load(path, bits=16)

    own = {"llama.rope.global.freq_base": 5e3, "llama.rope.local.freq_base": 20.0, "llama.vision.block_count": 1}
    theirs = load("a.gguf", own | {"tokenizer.chat_template": None}, {"v.blk.0.attn_q.weight": gaussian(rng, 4, 4)})
    usual = {"llama.rope.freq_base": 5e3, "llama.rope.freq_base_swa": 20.0, "llama.rope.scaling.factor": 8.0}
    twin = load("b.gguf", usual, {})
    assert same_bits(theirs.logits(IDS), twin.logits(IDS))
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    text = "<start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\n"
    assert theirs.decode(theirs.loaded.processor.template.prompt(chat, 1000)[0]) == text
