"""From a name or a path to a model in memory."""

import os
from dataclasses import dataclass
from functools import partial

from bitmill.base.progress import Progress
from bitmill.checkpoints import recipe
from bitmill.checkpoints.description import describe
from bitmill.checkpoints.opening import find_checkpoint
from bitmill.checkpoints.store import prompts
from bitmill.engine.fitting import Fitting
from bitmill.engine.load_options import LoadOptions
from bitmill.engine.loaded_encoder import LoadedEncoder
from bitmill.engine.loaded_model import LoadedModel
from bitmill.engine.speculative import loading as drafts
from bitmill.engine.vision.vision import Vision
from bitmill.engine.weight_loading import cache_entry_of, load_decoder
from bitmill.models import read_config
from bitmill.simd import targets
from bitmill.text.processor import TextProcessor
from bitmill.text.sentences import SentenceSettings
from bitmill.text.tokenizers.encoder_inputs import EncoderInputs, PromptedInputs
from bitmill.text.tokenizers.tokenizer import Tokenizer


@dataclass(frozen=True)
class Loader:
    name: str | os.PathLike[str]
    options: LoadOptions
    progress: Progress
    held_bytes: int  # Of the models that are loaded already.
    may_download_later: bool = True  # What only images need, when the first one comes.

    def language_model(self) -> LoadedModel:
        options = self.options
        source = find_checkpoint(self.name, options.revision, options.adapter)
        if not source.is_causal:
            raise ValueError(
                f"{self.name} is an encoder, and writes no text. Use bitmill.load_encoder, or `bitmill embed`."
            )
        is_from_hub = not os.path.exists(self.name)  # noqa: PTH110 (Path.exists raises on a long name)
        vision = Vision(str(self.name), source, options, may_download=self.may_download_later and is_from_hub)
        draft = drafts.asked_for(self.name, source, options)
        draft_bytes = drafts.bytes_of(draft, options.bits)
        fitting = Fitting(self.name, source, options.bits, options, self.held_bytes, draft_bytes)
        processor, decoder = load_decoder(fitting, self.progress, partial(TextProcessor, source.text, source.config))
        description = describe(source, options.bits, decoder.graph, options.mmproj)
        model = LoadedModel(processor, decoder, options, vision=vision, description=description)
        if options.prompt_cache_gb:
            target = targets.current()
            model.key = ascii([cache_entry_of(fitting).name, options.kv_bits, target.full_name, target.tuning])
            model.prompt_file_prefix = prompts.prefix_of(source.stored.files)
        model.draft = drafts.load_draft(draft, model, fitting, self.progress)
        model.memory_limit = fitting.limit_of(decoder, model.draft.decoder.weights if model.draft else None)
        vision.memory_limit = model.memory_limit
        return model

    def encoder(self) -> LoadedEncoder:
        source = find_checkpoint(self.name, self.options.revision).for_embedding()
        family = read_config(source.config)
        settings = SentenceSettings.read(source.config)
        runs_as_stored = source.is_quantized and self.options.bits == recipe.ENCODER_BITS
        bits = None if runs_as_stored else self.options.bits
        fitting = Fitting(self.name, source, bits, self.options, self.held_bytes)
        tokenizer, decoder = load_decoder(
            fitting, self.progress, partial(Tokenizer, source.text.tokenizer, source.text.tokenizer_config)
        )
        stated = source.text.tokenizer_config.get("model_max_length", (int, float), family.context)
        longest = max(int(min(settings.longest or stated, family.context)), 4)
        kind = PromptedInputs if family.is_causal else EncoderInputs
        inputs = kind(tokenizer, longest, lowercases=settings.lowercases, separators=family.separators)
        encoder = LoadedEncoder(inputs, settings, decoder, family.classifies_mean)
        encoder.description = describe(source, bits, decoder.graph)
        return encoder
