"""From a name or a path to a `Checkpoint`."""

import os
from pathlib import Path

from bitmill.base.config import Config
from bitmill.base.errors import FormatError
from bitmill.checkpoints.checkpoint import Checkpoint
from bitmill.checkpoints.drafters import is_assistant
from bitmill.checkpoints.genai import reader
from bitmill.checkpoints.genai.onnx_file import OnnxFile
from bitmill.checkpoints.gguf.file import Gguf
from bitmill.checkpoints.gguf.metadata import model_type_of
from bitmill.checkpoints.gguf.ollama_names import llama_cpp_keys
from bitmill.checkpoints.gguf.reader import from_gguf
from bitmill.checkpoints.safetensors.packed_checkpoint import PackedCheckpoint
from bitmill.checkpoints.safetensors.reader import from_hugging_face
from bitmill.checkpoints.store import ollama
from bitmill.checkpoints.store.hub import locate
from bitmill.checkpoints.store.ollama_layers import with_layers
from bitmill.checkpoints.stored import folder
from bitmill.checkpoints.stored.tensors import StoredTensors
from bitmill.checkpoints.weights import open_weights
from bitmill.models import read_config


def vet(settings: Config) -> object:
    """Refuses a model that no family runs."""
    return model_type_of(llama_cpp_keys(settings)) if "general.architecture" in settings else read_config(settings)


def vet_draft(settings: Config) -> object:
    return is_assistant(settings) or vet(settings)


def find_checkpoint(name: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    source = open_checkpoint(locate(name, revision, vet))
    return with_layers(source, str(name), ollama.layers_of(str(name))) if ollama.is_named(name) else source


def open_checkpoint(path: Path) -> Checkpoint:
    match open_weights(path):
        case StoredTensors() as weights:
            return folder.from_stored(weights)
        case PackedCheckpoint() as weights:
            return from_hugging_face(weights)
        case Gguf() as weights:
            return from_gguf(weights)
        case OnnxFile() as weights if (weights.path.parent / reader.CONFIG).exists():
            return reader.from_genai(weights)
    raise FormatError(f"{path} has no {reader.CONFIG} beside it. Run it in ONNX Runtime, after bitmill.onnx.register.")
