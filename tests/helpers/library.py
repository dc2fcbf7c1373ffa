"""A machine's models, in stores of their own."""

from gguf_files import write_llama, write_store
from tiny_model import random_tensors


def use_library(folder, monkeypatch, *names):
    """Each name becomes a model in Ollama's store, with answers of its own. No other model is listed."""
    from huggingface_hub import constants

    from bitmill.checkpoints.store import calibrations, model_cache

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "cache"))
    monkeypatch.setattr(model_cache, "folder", lambda: folder / "packed")
    monkeypatch.setattr(calibrations, "folder", lambda: folder / "calibrations")
    monkeypatch.setenv("OLLAMA_MODELS", str(folder / "store"))
    for index, name in enumerate(names):
        add_model(folder, name, index)


def add_model(folder, name, index):
    tensors = random_tensors()
    tensors["model.norm.weight"] = tensors["model.norm.weight"] * (-1) ** index * (1 + index // 2)
    file = write_llama(folder / "model.gguf", tensors)
    write_store(folder / "store", *name.split(":"), model=file.read_bytes())
