"""The Python API of a language model. It is thin over an `Engine`."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bitmill.base import checks
from bitmill.base.options import from_keywords, with_keywords_of
from bitmill.engine.batch import ScheduledTokens
from bitmill.engine.engine import Engine
from bitmill.engine.kv_cache.block_keys import common_length
from bitmill.engine.load_options import LoadOptions
from bitmill.engine.loaded_model import LoadedModel
from bitmill.engine.request_factory import EncodedPrompt, Prompt, RequestFactory, checked_ids
from bitmill.engine.results import Completion, Score
from bitmill.quant.floats import Floats
from bitmill.text import limits
from bitmill.text.sampling_params import SamplingParams
from bitmill.text.tokenizers.detokenizer import detokenize


class Model:
    """A language model, made by `bitmill.load`.

    Requests from all threads are decoded together. It pickles with its weights.
    """

    def __init__(self, loaded: LoadedModel, engine: Engine | None = None) -> None:
        """With no `engine`, the model gets one of its own."""
        self.loaded = loaded
        self.engine = engine or Engine()
        if not engine:
            self.engine.add_model(loaded)
        self._decoder = loaded.decoder
        self._tokenizer = loaded.processor.tokenizer

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.loaded,)

    @property
    def bits_per_weight(self) -> float:
        """What the matrices really take, scales and zero points included."""
        return self._decoder.weights.bits_per_weight

    @with_keywords_of(SamplingParams)
    def generate(self, prompt: Prompt, **settings: Any) -> str:
        """Returns the answer to a string, to messages in OpenAI's form, or to token ids, with any thinking in it.

        A string or messages go through the model's chat template, if it has one, unless `raw`. A last message from
        the assistant is continued. A message's content may have parts such as {"type": "image", "image": "cat.jpg"}.
        """
        (request,) = self.engine.run(self.loaded, [self._factory(settings).request(prompt)])
        request.raise_if_cut()
        return "".join(output.raw for output in request.outputs)

    @with_keywords_of(SamplingParams)
    def stream(self, prompt: Prompt, **settings: Any) -> Iterator[str]:
        """Yields what `generate` returns, in pieces as they come. Closing or dropping the iterator cancels the rest."""
        outputs = self.engine.stream(self.loaded, self._factory(settings).request(prompt))
        return (output.raw for output in outputs if output.raw)

    @with_keywords_of(SamplingParams)
    def complete(self, prompt: Prompt, **settings: Any) -> Completion:
        """Returns the answer of `generate`, taken apart into text, reasoning and tool calls."""
        return self.complete_many([prompt], **settings)[0]

    @with_keywords_of(SamplingParams)
    def complete_many(self, prompts: Iterable[Prompt], **settings: Any) -> list[Completion]:
        """Returns the answers in order. They are decoded together, and each is what `complete` gives alone."""
        requests = list(map(self._factory(settings).request, checks.listed("prompts", prompts)))
        return list(map(Completion.of, self.engine.run(self.loaded, requests)))

    def score(
        self,
        prompt: Prompt,
        continuations: Iterable[str | Sequence[int]],
        *,
        raw: bool = False,
        cache_salt: str | None = None,
    ) -> list[Score]:
        """Returns how likely each continuation is after the prompt. What they share is computed once."""
        params = SamplingParams(max_tokens=0, raw=raw, cache_salt=cache_salt)
        factory = RequestFactory(self.loaded, params, may_open_files=True)
        start = factory.encoded(prompt)
        text = prompt if isinstance(prompt, str) and not start.generation_prompt else None
        joined = (self._joined(start.ids, text, each) for each in checks.listed("continuations", continuations))
        requests = [factory.request(EncodedPrompt(ids, images=start.images), given) for ids, given in joined]
        return list(map(Score.of, self.engine.run(self.loaded, requests)))

    def encode(self, text: str) -> list[int]:
        """Returns token ids, with the first token that the model expects, if any. No chat template is applied."""
        if not isinstance(text, str):
            raise TypeError(f"text must be a string, not {type(text).__name__}.")
        return self._tokenizer.encode(text, add_start=True)

    def decode(self, ids: ArrayLike) -> str:
        return detokenize(self._tokenizer, checked_ids(ids, self.loaded.graph))

    def logits(self, ids: ArrayLike) -> Floats:
        """Returns [len(ids), vocabulary]: after each token, the next one's logits. It adds no token to `ids`."""
        checked = limits.require_few_tokens(checked_ids(ids, self.loaded.graph), self.loaded.context)
        return self._decoder.step([ScheduledTokens(self._decoder.sequence(), checked, outputs=len(checked))])

    def _factory(self, settings: dict[str, Any]) -> RequestFactory:
        return RequestFactory(self.loaded, from_keywords(SamplingParams, settings, "setting"), may_open_files=True)

    def _joined(self, start: list[int], text: str | None, continuation: str | Sequence[int]) -> tuple[list[int], int]:
        """Returns all the ids, and how many of them are given. A token that spans the seam is the continuation's."""
        if not isinstance(continuation, str):
            return start + checked_ids(continuation, self.loaded.graph), len(start)
        self._tokenizer.require_room(continuation, self.loaded.context)
        if text is not None:
            whole = self.encode(text + continuation)
            if given := common_length(np.array(start), np.array(whole)):
                return whole, given
        return start + self._tokenizer.encode(continuation, add_start=False, parse_specials=False), len(start)


@with_keywords_of(LoadOptions)
def load(hub_name_or_path: str | os.PathLike[str], **options: Any) -> Model:
    """Loads a language model from a Hugging Face name or address, a folder or a GGUF file.

    A quantized model runs as it is stored. A float one is quantized to `bits`, 4 by default, and `bits=16` leaves it
    unquantized. `revision` is a branch, tag or commit on Hugging Face. `kv_bits=8` halves the KV cache, and
    `kv_gb` is its budget, by default a quarter of the memory that the weights leave.

    `memory_gb` is all that the model may hold. A mixture that is larger reads its experts from disk as they are needed.

    `prompt_cache_gb` keeps prompts' keys and values on disk for later processes, up to that size.

    `adapter` is a LoRA adapter's folder, GGUF file or Hugging Face name.

    `mmproj` is a vision tower's GGUF file, where none lies beside the model's. `max_image_tokens` scales images down.

    `draft` chooses the draft tokens of speculative decoding, which changes only the speed. "auto" looks them up in the
    text so far, and asks the model's multi-token head, or a drafter that lies beside it on disk. "mtp" insists on one
    of those two. The name of a drafter or of a smaller model asks that, and None turns it off.
    """
    engine = Engine()
    return Model(engine.load(hub_name_or_path, from_keywords(LoadOptions, options, "option")), engine)
