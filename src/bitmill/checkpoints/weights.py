"""Opens a file or folder of weights in any format that bitmill reads."""

import os
from collections.abc import Mapping
from pathlib import Path

from bitmill.base import atomic
from bitmill.base.errors import FormatError
from bitmill.base.files import visible_files
from bitmill.base.model_files import ModelFile
from bitmill.checkpoints.genai.onnx_file import OnnxFile
from bitmill.checkpoints.gguf.file import Gguf, whole_models
from bitmill.checkpoints.gguf.header import is_gguf
from bitmill.checkpoints.safetensors.file import INDEX
from bitmill.checkpoints.safetensors.packed_checkpoint import PackedCheckpoint
from bitmill.checkpoints.stored.tensors import MANIFEST, StoredTensors
from bitmill.checkpoints.tensor_file import TensorFile
from bitmill.graph.tensors import Tensor

_BY_SUFFIX = {".gguf": Gguf, ".onnx": OnnxFile, ".safetensors": PackedCheckpoint, ".bin": PackedCheckpoint}


def load_weights(path: str | os.PathLike[str]) -> Mapping[str, Tensor]:
    """A lazy mapping from name to `Quantized` or array, for a GGUF, safetensors or ONNX file, or a folder.

    Nothing is requantized. The parts of a quantized layer in a checkpoint appear as one entry, `<layer>.weight`.
    """
    return open_weights(Path(path).expanduser())


def open_weights(path: Path) -> TensorFile:
    if not path.exists():
        raise FileNotFoundError(f"There is no file or folder {str(path)!r}.")
    if path.name in (ModelFile.CONFIG, INDEX, MANIFEST):
        path = path.parent
    atomic.finish(path)
    if path.is_dir() and (path / MANIFEST).exists():
        return StoredTensors(path)
    if path.is_dir() and not visible_files(path, ".safetensors"):
        models = whole_models(file.name for file in visible_files(path, ".gguf", ".onnx"))
        if len(models) > 1:
            raise FormatError(f"{path} holds several models. Name one of them, such as {path / models[0]}.")
        path = path / models[0] if models else path
    if path.is_dir():
        return PackedCheckpoint(path)
    if not path.is_file():
        raise FormatError(f"{path} is not an ordinary file.")
    # Ollama and the Hugging Face cache keep GGUF files under names of their own.
    if (suffix := ".gguf" if is_gguf(path) else path.suffix.lower()) not in _BY_SUFFIX:
        raise FormatError(
            f"{path} is not a .gguf, .safetensors or .onnx file. bitmill does not read pickled checkpoints."
        )
    return _BY_SUFFIX[suffix](path)
