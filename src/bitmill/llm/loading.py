"""From a name or a path to a `Model`."""

import os
import warnings
from pathlib import Path

from bitmill.formats.errors import FormatError
from bitmill.formats.gguf.file import Gguf
from bitmill.formats.hub import locate
from bitmill.formats.safetensors.packed_checkpoint import PackedCheckpoint
from bitmill.formats.settings import Settings
from bitmill.formats.stored.tensors import StoredTensors
from bitmill.formats.weights import open_weights
from bitmill.kernels.matmul import arena
from bitmill.llm import model_cache, recipe, stored
from bitmill.llm.checkpoint import Checkpoint, Progress
from bitmill.llm.config import read_config
from bitmill.llm.decoder import Decoder
from bitmill.llm.gguf_model import from_gguf
from bitmill.llm.gguf_settings import model_type_of
from bitmill.llm.hugging_face import from_hugging_face
from bitmill.llm.model import Model
from bitmill.llm.parts import Parts
from bitmill.ops.choice import check_kernel
from bitmill.runtime.memory import require_memory
from bitmill.text.conventions import Conventions


def load(
    hub_name_or_path: str | os.PathLike[str],
    *,
    bits: int | str | None = None,
    kernel: str = "auto",
    revision: str | None = None,
) -> Model:
    """Loads a language model from a Hugging Face name or address, a folder or a GGUF file.

    A quantized model runs as it is stored. A float one is quantized to `bits`, 4 by default, and the result
    is cached. `bits=16` leaves it unquantized. `revision` is a branch, tag or commit on Hugging Face.
    """
    return load_with_progress(hub_name_or_path, bits, kernel, lambda what, done, total: None, revision)


def load_with_progress(
    name: str | os.PathLike[str], bits: int | str | None, kernel: str, progress: Progress, revision: str | None = None
) -> Model:
    check_kernel(kernel)
    recipe.check_bits(bits)
    source = find_checkpoint(name, revision)
    config, conventions = read_config(source.config), Conventions(source.text, source.config)
    checkpoint, nbytes = at_width(source, bits), recipe.estimated_bytes(source, bits)
    require_memory(str(name), nbytes, "Choose fewer bits")
    if checkpoint is not source:
        checkpoint = model_cache.cached(source, checkpoint, bits or recipe.DEFAULT_BITS, nbytes, progress)
    parts = Parts(checkpoint.without_copied_head(), kernel, keeps=True)
    with arena.together():
        decoder = Decoder(config, parts, progress)
    if kernel == "lut" and "dot" in parts.kernels and "lut" not in parts.kernels:
        raise ValueError("kernel='lut' takes integer codes of 1 to 4 bits, and no layer has them. Use kernel='auto'.")
    return Model(conventions, decoder)


def find_checkpoint(name: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    def vet(settings: Settings) -> object:
        return model_type_of(settings) if "general.architecture" in settings else read_config(settings)

    return open_checkpoint(locate(name, revision, vet))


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
