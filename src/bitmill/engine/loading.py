"""From a name or a path to a `Model`."""

import os
from concurrent.futures import ThreadPoolExecutor

from bitmill.checkpoints import model_cache, recipe
from bitmill.checkpoints.opening import find_checkpoint
from bitmill.engine.decoder import Decoder
from bitmill.engine.model import Model
from bitmill.kernels.attention.pages import KV_BITS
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
    kv_bits: int = 16,
) -> Model:
    """Loads a language model from a Hugging Face name or address, a folder or a GGUF file.

    A quantized model runs as it is stored. A float one is quantized to `bits`, 4 by default, and `bits=16` leaves it
    unquantized. `revision` is a branch, tag or commit on Hugging Face. `kv_bits=8` halves the KV cache.
    """
    return load_with_progress(hub_name_or_path, bits, kernel, silently, revision, kv_bits)


def load_decoder(
    name: str | os.PathLike[str], bits: int | str | None = None, kernel: str = "auto", kv_bits: int = 16
) -> Decoder:
    """The model at the level of tokens."""
    return load(name, bits=bits, kernel=kernel, kv_bits=kv_bits)._decoder


def load_with_progress(
    name: str | os.PathLike[str],
    bits: int | str | None,
    kernel: str,
    progress: Progress,
    revision: str | None = None,
    kv_bits: int = 16,
) -> Model:
    check_kernel(kernel)
    recipe.check_bits(bits)
    if not hasattr(kv_bits, "__index__") or kv_bits not in KV_BITS:
        raise ValueError(f"kv_bits must be 16 or 8, not {kv_bits!r}.")
    source = find_checkpoint(name, revision)
    read_config(source.config)  # Settings are refused before tensors are.
    with ThreadPoolExecutor(1) as helper:  # Building the tokenizer takes as long as all the rest of a warm start.
        building = helper.submit(Conventions, source.text, source.config)
        source.graph()
        checkpoint = recipe.at_width(source, bits)
        require_memory(str(name), recipe.estimated_bytes(source, bits), "Choose fewer bits")
        entry = model_cache.Entry(source, "own" if source.is_quantized else bits or recipe.DEFAULT_BITS, kernel)
        if cached := entry.read():
            decoder = Decoder(*cached, int(kv_bits))
            return Model(building.result(), decoder)
        conventions = building.result()  # Any refusal comes before the rounding.
    checkpoint = checkpoint.without_copied_head()
    decoder = Decoder.load(checkpoint.graph(), checkpoint.tensors, kernel, progress, int(kv_bits))
    kernels = {stack.layout.kernel for stack in decoder.weights.stacks}
    if kernel == "lut" and "dot" in kernels and "lut" not in kernels:
        raise ValueError("kernel='lut' takes integer codes of 1 to 4 bits, and no layer has them. Use kernel='auto'.")
    entry.write(decoder.graph, decoder.weights)
    return Model(conventions, decoder)
