"""From a checkpoint to a decoder, through the model cache."""

import errno
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from bitmill.base.progress import Progress
from bitmill.checkpoints import recipe
from bitmill.checkpoints.store.model_cache import CacheEntry
from bitmill.checkpoints.store.packed_file import PackedFile
from bitmill.engine.decoder import Decoder
from bitmill.engine.fitting import Fitting
from bitmill.engine.offload.expert_cache import ExpertCache
from bitmill.engine.placement import place_on_nodes
from bitmill.engine.rounding import default
from bitmill.graph.packing import Packing
from bitmill.graph.recording import Graph
from bitmill.graph.weights import Weights
from bitmill.runtime import pool
from bitmill.text.processor import TextProcessor

Text = TypeVar("Text")


def load_decoder(fitting: Fitting, progress: Progress, build_text: Callable[[], Text]) -> tuple[Text, Decoder]:
    source = fitting.source
    kernel = fitting.options.kernel
    with ThreadPoolExecutor(1) as helper:  # Building the tokenizer takes as long as all the rest of a warm start.
        building = helper.submit(build_text)
        source.graph()
        recipe.check_width(source, fitting.bits)
        fitting.refuse_if_hopeless()
        entry = cache_entry_of(fitting)
        decoder = _decoder_of(entry.read(), fitting)
        text = building.result()  # Any refusal comes before the rounding.
    if not decoder:
        processor = text if isinstance(text, TextProcessor) else None
        checkpoint = default.at_width(source.without_copied_head(), fitting.bits, progress, processor)
        packing = Packing(checkpoint.graph(), checkpoint.tensors, kernel, progress, fitting.kv_bits, fitting.loaders)
        decoder = _pack(packing, entry, fitting)
    kernels = {stack.layout.kernel for stack in decoder.weights.stacks}
    if kernel == "lut" and "dot" in kernels and "lut" not in kernels:
        raise ValueError("kernel='lut' takes integer codes of 1 to 4 bits, and no layer has them. Use kernel='auto'.")
    return text, decoder


def cache_entry_of(fitting: Fitting) -> CacheEntry:
    bits = "own" if fitting.source.is_quantized else fitting.bits or recipe.DEFAULT_BITS
    return CacheEntry.of(fitting.source, bits, fitting.options.kernel)


def _pack(packing: Packing, entry: CacheEntry, fitting: Fitting) -> Decoder:
    """A cache that is read-only or full costs only time, unless the model needs it for its experts."""
    try:
        entry.write(packing.graph, packing.parts(), fitting.estimated_bytes)
        if decoder := _decoder_of(entry.read(), fitting):
            return decoder
        raise OSError(errno.EIO, "What was written there could not be read back")
    except OSError as problem:
        fitting.require_whole(problem)
    return _resident(packing.graph, packing.whole(), fitting)


def _decoder_of(file: PackedFile | None, fitting: Fitting) -> Decoder | None:
    if file and fitting.must_offload(file):
        cache = ExpertCache(file)
        return Decoder(file.graph, cache.weights, fitting.kv_bits, expert_cache=cache)
    return _resident(file.graph, file.weights, fitting) if file and file.has_whole_experts() else None


def _resident(graph: Graph, weights: Weights, fitting: Fitting) -> Decoder:
    if nodes := pool.machine().nodes:
        place_on_nodes(weights, nodes)
    return Decoder(graph, weights, fitting.kv_bits)
