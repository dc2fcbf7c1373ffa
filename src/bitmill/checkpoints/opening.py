"""From a name or a path to a `Checkpoint`."""

import os
from pathlib import Path

from bitmill.base.config import Config
from bitmill.base.errors import FormatError
from bitmill.checkpoints.adapters import with_adapter
from bitmill.checkpoints.checkpoint import Checkpoint
from bitmill.checkpoints.drafters import is_assistant
from bitmill.checkpoints.genai import reader
from bitmill.checkpoints.genai.onnx_file import OnnxFile
from bitmill.checkpoints.gguf.file import Gguf
from bitmill.checkpoints.gguf.metadata import model_type_of
from bitmill.checkpoints.gguf.ollama_names import llama_cpp_keys
from bitmill.checkpoints.gguf.reader import from_gguf, read_settings
from bitmill.checkpoints.rerankers import with_any_classifier
from bitmill.checkpoints.safetensors.packed_checkpoint import PackedCheckpoint
from bitmill.checkpoints.safetensors.reader import from_hugging_face
from bitmill.checkpoints.store import ollama
from bitmill.checkpoints.store.hub import locate, locate_adapter
from bitmill.checkpoints.store.ollama_layers import with_layers
from bitmill.checkpoints.stored import folder
from bitmill.checkpoints.stored.tensors import StoredTensors
from bitmill.checkpoints.weights import open_weights
from bitmill.models import read_config, text_config
from bitmill.text.files import read_text_files
from bitmill.text.processor import TextProcessor
from bitmill.text.sentences import with_sentence_files

_SHOWN_BY_TENSORS = ("phi3", "gemma3_text")  # Their keys mean something only together with those.


def vet(settings: Config) -> None:
    """Refuses what loading would, as far as a config.json and the files beside it, or a GGUF file's keys, show that."""
    if "general.architecture" not in settings:
        folder = Path(settings.source).parent
        config = with_sentence_files(text_config(settings), folder)
        read_config(config)
        TextProcessor(read_text_files(folder, config), config)
        return
    keys = llama_cpp_keys(settings)
    if settings.entries.get("tokenizer.ggml.tokens") is None or model_type_of(keys) in _SHOWN_BY_TENSORS:
        model_type_of(keys)
    else:
        read_settings(keys, {}, {"vocab_size": 1})


def vet_draft(settings: Config) -> None:
    if not is_assistant(settings):
        vet(settings)


def find_checkpoint(
    name: str | os.PathLike[str], revision: str | None = None, adapter: str | os.PathLike[str] | None = None
) -> Checkpoint:
    source = open_checkpoint(locate(name, revision, vet))
    if ollama.is_named(name):
        layers = ollama.layers_of(str(name))
        source = with_layers(source, str(name), layers)
        if "adapter" in layers and adapter:
            raise ValueError(f"{name} has an adapter of its own, and a model takes one. Leave adapter out.")
        adapter = adapter or layers.get("adapter")
    return with_adapter(source, locate_adapter(adapter)) if adapter else source


def open_checkpoint(path: Path) -> Checkpoint:
    match open_weights(path):
        case StoredTensors() as weights:
            return folder.from_stored(weights)
        case PackedCheckpoint() as weights:
            return with_any_classifier(from_hugging_face(weights))
        case Gguf() as weights:
            return with_any_classifier(from_gguf(weights), str(weights.metadata.get("general.name")))
        case OnnxFile() as weights if (weights.path.parent / reader.CONFIG).exists():
            return reader.from_genai(weights)
    raise FormatError(f"{path} has no {reader.CONFIG} beside it. Run it in ONNX Runtime, after bitmill.onnx.register.")
