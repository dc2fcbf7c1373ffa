"""Drafters are found where their publishers put them, and only their own model's."""

import shutil

import pytest
from gguf_files import write_llama, write_store
from tiny_model import random_tensors

import bitmill
from bitmill.checkpoints.opening import find_checkpoint
from bitmill.checkpoints.store import drafts


def beside(name):
    return [path.name for path in drafts._published_beside(name, find_checkpoint(name))]


def test_a_gguf_file_goes_by_its_name_and_is_no_second_model(tmp_path):
    model = write_llama(tmp_path / "Tiny-1B-Q4_K_M.gguf", random_tensors())
    (tmp_path / "MTP").mkdir()
    for name in ("mtp-tiny-1b.gguf", "MTP/mtp-Tiny-1B-Q8_0.gguf", "mtp-Tiny-12B.gguf", "mtp-tiny-1b.txt"):
        (tmp_path / name).touch()
    assert beside(model) == beside(tmp_path) == ["mtp-tiny-1b.gguf", "mtp-Tiny-1B-Q8_0.gguf"]
    with pytest.warns(UserWarning, match="runs without its drafter"):
        bitmill.load(tmp_path)


def test_ollamas_layer(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    model = write_llama(tmp_path / "a.gguf", random_tensors()).read_bytes()
    layers = write_store(tmp_path, "tiny", model=model, draft="a drafter")
    assert beside("ollama:tiny") == [layers["draft"].name]
    layers["draft"].unlink()
    assert bitmill.load("ollama:tiny").loaded.draft is None


def test_an_assistant_is_taken_from_the_hubs_cache_and_never_downloaded_unasked(hub):
    bitmill.load("owner/tiny")
    assert beside("owner/tiny") == [] and list(hub.entry.parent.glob("models--*")) == [hub.entry]
    shutil.copytree(hub.entry, f"{hub.entry}-assistant", symlinks=True)
    assert len(beside("owner/tiny")) == 1
