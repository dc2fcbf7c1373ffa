"""Finding a model by its name, through the real client."""

import json
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
from gguf_files import write_gguf, write_llama
from local_hub import commit_of, only_gguf
from safetensors.numpy import save_file
from tiny_model import random_tensors, write_model

import bitmill
from bitmill import FormatError
from bitmill.checkpoints.store.hub import locate
from bitmill.checkpoints.store.hub.names import HubName

pytestmark = pytest.mark.filterwarnings("error:Hugging Face")


def shard(folder):
    tensors = random_tensors()
    homes = {name: f"part{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(homes.values()):
        save_file({name: tensors[name] for name in homes if homes[name] == file}, folder / file)
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("gpt2", ("gpt2",)),
        (" a/b.c/\n", ("a/b.c",)),
        ("a/b@refs/pr/3:Q4_0", ("a/b", "refs/pr/3", "", "Q4_0")),
        ("a/b/sub/m.GGUF", ("a/b", None, "sub/m.GGUF")),
        ("hf.co/a/b:q8_0", ("a/b", None, "", "q8_0")),
        ("hf://a/b@v1/m.gguf", ("a/b", "v1", "m.gguf")),
        ("https://huggingface.co/a/b?library=transformers#usage", ("a/b",)),
        ("https://huggingface.co/a/b/tree/main/4bit", ("a/b", "main", "4bit")),
        ("https://huggingface.co/a/b/resolve/refs%2Fpr%2F1/m%201.gguf?download=true", ("a/b", "refs/pr/1", "m 1.gguf")),
        *((text, None) for text in ("models/m.gguf", "m.gguf", "./a/b", "data/models/llama", "a/b/../m.gguf", "")),
        ("https://example.com/a/b", None),
    ],
)
def test_names_as_people_paste_them(text, expected):
    assert HubName.parse(text) == (expected and HubName(*expected))


def test_shards_are_fetched_once_and_no_other_copy_is(hub):
    shard(hub.revisions["main"])
    expected = bitmill.load(hub.revisions["main"]).generate("Hi", max_tokens=5)
    assert bitmill.load("owner/tiny").generate("Hi", max_tokens=5) == expected
    assert "consolidated.safetensors" not in hub.downloads
    hub.requests = 0
    assert locate("owner/tiny") == locate(hub.entry) == hub.entry / "snapshots" / commit_of("main")
    assert hub.requests == 0


@pytest.mark.parametrize("file", ["part1.safetensors", "chat_template.jinja", "model.safetensors.index.json"])
def test_a_download_that_stopped_is_finished(hub, file):
    shard(hub.revisions["main"])
    (hub.revisions["main"] / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (locate("owner/tiny") / file).unlink()
    assert (locate("owner/tiny") / file).is_file()


def test_without_the_network_a_doubtful_or_partial_download_is_refused(hub, monkeypatch):
    snapshot, hub.broken = locate("owner/tiny"), {"/"}
    shutil.rmtree(hub.entry / ".no_exist")
    with pytest.raises(FileNotFoundError, match=r"may lack generation_config\.json"):
        locate("owner/tiny")
    assert locate(snapshot) == snapshot
    hub.broken = {"chat_template.jinja"}
    (hub.revisions["main"] / "chat_template.jinja").write_text("Hi")
    monkeypatch.setattr("huggingface_hub.get_cached_repo_tree", lambda *_, **__: [Mock(path="chat_template.jinja")])
    with pytest.raises(FileNotFoundError, match=r"stopped before chat_template\.jinja"):
        locate("owner/tiny")


def test_revisions(hub, tmp_path):
    hub.revisions["refs/pr/1"] = write_model(tmp_path / "other", max_position_embeddings=5)
    for name, revision in [("owner/tiny@refs/pr/1", None), ("owner/tiny", commit_of("refs/pr/1"))]:
        with pytest.raises(ValueError, match="context is 5"):
            bitmill.load(name, revision=revision).logits(range(6))
    assert locate("owner/tiny").name == commit_of("main")
    with pytest.raises(ValueError, match="only a Hugging Face name takes a revision"):
        bitmill.load(tmp_path / "other", revision="main")


def test_a_type_picks_one_file(hub):
    folder = only_gguf(hub, "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-Q4_K.gguf", "m.BF16.gguf", "mmproj-F16.gguf")
    (folder / "F16").mkdir()
    write_gguf(folder / "F16" / "m.gguf", dict.fromkeys("abc", np.ones(4, np.float32)), split_max_tensors=2)
    assert locate("owner/tiny:q4_k_m").name == "m-Q4_K_M.gguf"
    assert len(bitmill.load_weights(locate("owner/tiny:F16"))) == 3
    assert hub.downloads == ["m-Q4_K_M.gguf", "F16/m-00001-of-00002.gguf", "F16/m-00002-of-00002.gguf"]
    for name, problem in (("owner/tiny", "several GGUF files"), ("owner/tiny:Q9", "no GGUF file of type Q9")):
        with pytest.raises(FormatError, match=f"{problem}.*m-Q4_K_M.gguf"):  # F16/m.gguf may be another model.
            locate(name)
    hub.broken = {"/"}
    assert locate("owner/tiny:Q4_K_M") == locate("https://huggingface.co/owner/tiny/blob/main/m-Q4_K_M.gguf")


def test_a_repositorys_only_file_needs_no_name(hub):
    only_gguf(hub, "m.gguf")
    first, hub.requests = locate("owner/tiny"), 0
    assert (first.name, locate("owner/tiny"), hub.requests) == ("m.gguf", first, 0)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "novel"}, "'novel'"),
        ({"novel": 1, "transformers_version": "99.0"}, "novel=1"),
        ({"quantization_config": {"quant_method": "x"}}, "'x'"),
    ],
)
def test_a_refusal_comes_before_the_weights(hub, config, message):
    write_model(hub.revisions["main"], **config)
    with pytest.raises(FormatError, match=message):
        bitmill.load("owner/tiny")
    assert "model.safetensors" not in hub.downloads


def test_so_it_does_for_gguf(hub):
    write_llama(only_gguf(hub, "m.gguf") / "m.gguf", random_tensors(), architecture="novel")
    with pytest.raises(FormatError, match="does not run the architecture 'novel'"):
        bitmill.load("owner/tiny/m.gguf")
    assert hub.downloads == []


def test_an_index_cannot_have_another_path_fetched(hub):
    shard(hub.revisions["main"])
    (hub.revisions["main"] / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../b.safetensors"}}')
    with pytest.raises(FormatError, match="not a path inside"):
        locate("owner/tiny")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/gated", "is gated.*hf auth login"),
        ("owner/misspelt", "Check the spelling"),
        ("owner/tiny@v9", "no branch, tag or commit 'v9'"),
        ("owner/tiny/m.gguf", "has no file m.gguf"),
    ],
)
def test_names_that_lead_nowhere(hub, name, message):
    with pytest.raises(OSError, match=message):
        bitmill.load(name)
