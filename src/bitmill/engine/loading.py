"""From a name or a path to a model in memory."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from bitmill.base.memory import require_memory
from bitmill.base.progress import Progress
from bitmill.checkpoints import mtp, recipe
from bitmill.checkpoints.checkpoint import Checkpoint
from bitmill.checkpoints.opening import find_checkpoint
from bitmill.checkpoints.store import model_cache
from bitmill.engine.decoder import Decoder
from bitmill.engine.load_options import LoadOptions
from bitmill.engine.loaded_encoder import LoadedEncoder
from bitmill.engine.loaded_model import LoadedModel
from bitmill.engine.placement import place_on_nodes
from bitmill.engine.speculative.draft_model import DraftModel
from bitmill.graph.tensors import LazyTensors
from bitmill.graph.weights import Weights
from bitmill.models import read_config
from bitmill.runtime import pool
from bitmill.text.processor import TextProcessor
from bitmill.text.sentences import SentenceSettings
from bitmill.text.tokenizers.encoder_inputs import EncoderInputs
from bitmill.text.tokenizers.tokenizer import Tokenizer

Text = TypeVar("Text")

_PROBE = "Draft 1,024 more tokens: naïve_café(東京)"  # Two vocabularies that agree on this are taken for one.


@dataclass(frozen=True)
class Loader:
    name: str | os.PathLike[str]
    options: LoadOptions
    progress: Progress
    held_bytes: int  # Of the models that are loaded already.

    def language_model(self) -> LoadedModel:
        options = self.options
        source = find_checkpoint(self.name, options.revision)
        if not source.is_causal:
            raise ValueError(
                f"{self.name} is an encoder, and writes no text. Use bitmill.load_encoder, or `bitmill embed`."
            )
        head = mtp.head_of(source, options.bits) if options.draft == "mtp" else None
        processor, decoder = self._load(source, options.bits, partial(TextProcessor, source.text, source.config))
        model = LoadedModel(processor, decoder, options)
        if head:
            model.draft = DraftModel(_mtp_decoder(decoder, head, source, options.kernel), is_mtp_head=True)
        elif options.draft_model:
            model.draft = DraftModel(self._smaller_model(options.draft_model, model))
        return model

    def encoder(self) -> LoadedEncoder:
        source = find_checkpoint(self.name, self.options.revision).for_embedding()
        family = read_config(source.config)
        settings = SentenceSettings.read(source.config)
        runs_as_stored = source.is_quantized and self.options.bits == recipe.ENCODER_BITS
        bits = None if runs_as_stored else self.options.bits
        tokenizer, decoder = self._load(
            source, bits, partial(Tokenizer, source.text.tokenizer, source.text.tokenizer_config)
        )
        stated = source.text.tokenizer_config.get("model_max_length", (int, float), family.context)
        longest = max(int(min(settings.longest or stated, family.context)), 4)
        inputs = EncoderInputs(tokenizer, longest, lowercases=settings.lowercases, separators=family.separators)
        return LoadedEncoder(inputs, settings, decoder)

    def _smaller_model(self, name: str, target: LoadedModel) -> Decoder:
        loader = Loader(name, LoadOptions(draft=None), self.progress, self.held_bytes + target.nbytes)
        smaller = loader.language_model()
        own, other = (each.processor.tokenizer.encode(_PROBE, add_start=False) for each in (smaller, target))
        if own != other:
            raise ValueError(f"The draft {name} has another vocabulary. Choose a smaller model of the same family.")
        return smaller.decoder

    def _load(self, source: Checkpoint, bits: int | str | None, build_text: Callable[[], Text]) -> tuple[Text, Decoder]:
        kernel = self.options.kernel
        kv_bits = int(self.options.kv_bits)
        with ThreadPoolExecutor(1) as helper:  # Building the tokenizer takes as long as all the rest of a warm start.
            building = helper.submit(build_text)
            source.graph()
            checkpoint = recipe.at_width(source, bits)
            self._require_memory(recipe.estimated_bytes(source, bits))
            entry = model_cache.CacheEntry(
                source, "own" if source.is_quantized else bits or recipe.DEFAULT_BITS, kernel
            )
            if cached := entry.read():
                if nodes := pool.machine().nodes:
                    place_on_nodes(cached[1], nodes)
                decoder = Decoder(*cached, kv_bits)
                return building.result(), decoder
            text = building.result()  # Any refusal comes before the rounding.
        checkpoint = checkpoint.without_copied_head()
        decoder = Decoder.load(checkpoint.graph(), checkpoint.tensors, kernel, self.progress, kv_bits)
        kernels = {stack.layout.kernel for stack in decoder.weights.stacks}
        if kernel == "lut" and "dot" in kernels and "lut" not in kernels:
            raise ValueError(
                "kernel='lut' takes integer codes of 1 to 4 bits, and no layer has them. Use kernel='auto'."
            )
        entry.write(decoder.graph, decoder.weights)
        return text, decoder

    def _require_memory(self, nbytes: int) -> None:
        if self.held_bytes:
            what = f"{self.name}, with the {self.held_bytes / 1e9:.1f} GB of models that are loaded before it,"
            require_memory(what, self.held_bytes + nbytes, "Load fewer models")
        require_memory(str(self.name), nbytes, "Choose fewer bits")


def _mtp_decoder(target: Decoder, tensors: LazyTensors, source: Checkpoint, kernel: str) -> Decoder:
    """Loads a multi-token prediction head, which shares its model's embedding and output head."""
    weights = Weights()
    weights.matrices = {name: each for name, each in target.weights.matrices.items() if name in ("embedding", "head")}
    graph = read_config(source.config).mtp_graph({*tensors, *weights.matrices})
    return Decoder(graph, weights.load(graph, graph.operations[1:], tensors, kernel))
