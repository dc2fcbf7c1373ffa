"""From a name or a path to a `Model`."""

import os

from bitmill.checkpoints import model_cache, recipe
from bitmill.checkpoints.opening import find_checkpoint
from bitmill.engine.decoder import Decoder
from bitmill.engine.model import Model
from bitmill.models import read_config
from bitmill.ops.choice import check_kernel
from bitmill.runtime.memory import require_memory
from bitmill.runtime.progress import Progress, silently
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
    return load_with_progress(hub_name_or_path, bits, kernel, silently, revision)


def load_decoder(name: str | os.PathLike[str], bits: int | str | None = None, kernel: str = "auto") -> Decoder:
    """The model at the level of tokens."""
    return load(name, bits=bits, kernel=kernel)._decoder


def load_with_progress(
    name: str | os.PathLike[str], bits: int | str | None, kernel: str, progress: Progress, revision: str | None = None
) -> Model:
    check_kernel(kernel)
    recipe.check_bits(bits)
    source = find_checkpoint(name, revision)
    read_config(source.config)  # Settings are refused before tensors are.
    conventions = Conventions(source.text, source.config)
    source.graph()  # And both before any rounding.
    checkpoint = recipe.at_width(source, bits)
    nbytes = recipe.estimated_bytes(source, bits)
    require_memory(str(name), nbytes, "Choose fewer bits")
    if checkpoint is not source:
        checkpoint = model_cache.cached(source, checkpoint, bits or recipe.DEFAULT_BITS, nbytes, progress)
    checkpoint = checkpoint.without_copied_head()
    decoder = Decoder.load(checkpoint.graph(), checkpoint.tensors, kernel, progress)
    kernels = {stack.layout.kernel for stack in decoder.weights.stacks}
    if kernel == "lut" and "dot" in kernels and "lut" not in kernels:
        raise ValueError("kernel='lut' takes integer codes of 1 to 4 bits, and no layer has them. Use kernel='auto'.")
    return Model(conventions, decoder)
