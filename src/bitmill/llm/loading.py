"""From a name or a path to a `Model`."""

import os
import warnings
from pathlib import Path

from bitmill.formats.errors import FormatError
from bitmill.formats.gguf import Gguf
from bitmill.formats.hub import locate
from bitmill.formats.packed_checkpoint import PackedCheckpoint
from bitmill.formats.stored_tensors import StoredTensors
from bitmill.formats.weights import open_weights
from bitmill.kernels import arena
from bitmill.llm import model_cache, recipe, stored
from bitmill.llm.checkpoint import Checkpoint, Progress
from bitmill.llm.config import read_config
from bitmill.llm.decoder import Decoder
from bitmill.llm.gguf_model import from_gguf
from bitmill.llm.hugging_face import from_hugging_face
from bitmill.llm.model import Model
from bitmill.llm.parts import Parts
from bitmill.llm.tokenizer import Tokenizer
from bitmill.ops.choice import check_kernel
from bitmill.runtime.memory import require_memory


def load(hub_name_or_path: str | os.PathLike[str], *, bits: int | str | None = None, kernel: str = "auto") -> Model:
    """Loads a language model from a Hugging Face name, a folder or a GGUF file.

    A quantized model runs as it is stored. A float one is quantized to `bits`, 4 by default, and the result
    is cached. `bits=16` leaves it unquantized.
    """
    return load_with_progress(hub_name_or_path, bits, kernel, lambda what, done, total: None)


def load_with_progress(name: str | os.PathLike[str], bits: int | str | None, kernel: str, progress: Progress) -> Model:
    check_kernel(kernel)
    recipe.check_bits(bits)
    source = open_checkpoint(locate(name))
    config, tokenizer = read_config(source.config), Tokenizer(source.text.tokenizer, source.source)
    checkpoint = at_width(source, bits)
    require_memory(str(name), recipe.estimated_bytes(source, bits), "Choose fewer bits")
    if checkpoint is not source:
        checkpoint = model_cache.cached(checkpoint, bits or recipe.DEFAULT_BITS, progress)
    with arena.together():
        return Model(source, tokenizer, Decoder(config, Parts(checkpoint, kernel), progress))


def open_checkpoint(path: Path) -> Checkpoint:
    match open_weights(path):
        case StoredTensors() as weights:
            return stored.from_stored(weights)
        case PackedCheckpoint() as weights:
            return from_hugging_face(weights)
        case Gguf() as weights:
            return from_gguf(weights)
    raise FormatError(f"{path} is an ONNX model. Run it in ONNX Runtime, after bitmill.onnx.register.")


def at_width(checkpoint: Checkpoint, bits: int | str | None) -> Checkpoint:
    if checkpoint.is_quantized and bits is not None:
        raise ValueError(f"{checkpoint.source} is quantized already, and runs as it is stored. Leave bits out.")
    if checkpoint.is_quantized or bits == recipe.UNQUANTIZED:
        return checkpoint
    if bits is not None and recipe.ruins_models(bits):
        advice = "Use 4 or more, or `bitmill quantize --calibrate`."
        warnings.warn(f"Plain rounding to bits={bits} ruins an ordinary model's answers. {advice}", stacklevel=4)
    return recipe.quantized(checkpoint, bits or recipe.DEFAULT_BITS)
