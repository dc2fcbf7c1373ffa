"""A language model, ready to answer."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bitmill import checks
from bitmill.engine.batch import Feed
from bitmill.engine.decoder import Decoder
from bitmill.engine.prefixes import LastChat
from bitmill.engine.sampling import Sampler, check_stops, until
from bitmill.quant.floats import Floats
from bitmill.text import limits
from bitmill.text.conventions import Conventions
from bitmill.text.messages import Messages, plain_messages


@dataclass
class Timing:
    prompt_tokens: int = 0
    prompt_seconds: float = 0
    new_tokens: int = 0  # Without the one that ends the turn.
    steps: int = 0  # After the prompt's, which gives the first token.
    step_seconds: float = 0
    finished: bool = False  # By the model's own choice.
    filled_context: bool = False


class Model:
    """Made by `bitmill.load`. Several threads may use it at once. It pickles with its weights."""

    def __init__(self, conventions: Conventions, decoder: Decoder) -> None:
        self._conventions = conventions
        self._decoder = decoder
        self._tokenizer = conventions.tokenizer
        self._template = conventions.template
        self._last_chat = LastChat(decoder)
        self._timing = Timing()

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._conventions, self._decoder)

    @property
    def bits_per_weight(self) -> float:
        """What the matrices really take, scales and zero points included."""
        return self._decoder.weights.bits_per_weight

    def generate(
        self,
        prompt: str | Messages,
        *,
        max_tokens: int = 256,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        raw: bool = False,
    ) -> str:
        """The answer to a string, or to a list of {"role": ..., "content": ...} messages.

        The prompt goes through the model's chat template, if it has one, unless `raw`. A setting that is
        None is the model's own. `temperature=0` always takes the likeliest token, and `top_k=0` sets no limit.
        """
        settings: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
        settings |= {"repetition_penalty": repetition_penalty, "seed": seed}
        return "".join(self.stream(prompt, max_tokens=max_tokens, stop=stop, raw=raw, **settings))

    def stream(
        self,
        prompt: str | Messages,
        *,
        max_tokens: int = 256,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        raw: bool = False,
    ) -> Iterator[str]:
        """As `generate`, in pieces as they come."""
        settings = self._conventions.generation.overridden(
            temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, repetition_penalty=repetition_penalty
        )
        max_tokens = checks.integer("max_tokens", max_tokens, 0, 2**31)
        stops = [*settings.stops, *check_stops(() if stop is None else stop)]
        continues = raw or not self._template.source
        if not (ids := self._encode_prompt(prompt, continues)):
            raise ValueError("The prompt is empty. Give the model some text to continue.")
        tokens = self._tokens(ids, max_tokens, Sampler(settings, seed, ids))
        return until(self._tokenizer.pieces(tokens, continues=continues), stops)

    def encode(self, text: str) -> list[int]:
        """Token ids, with the first token that the model expects, if any. No chat template is applied."""
        if not isinstance(text, str):
            raise TypeError(f"text must be a string, not {type(text).__name__}.")
        return self._tokenizer.encode(text, add_start=True)

    def decode(self, ids: ArrayLike) -> str:
        return self._tokenizer.decode(self._ids(ids))

    def logits(self, ids: ArrayLike) -> Floats:
        """[len(ids), vocabulary]: after each token, the logits of the next. It adds no tokens, and keeps no state."""
        decoder = self._decoder
        checked = limits.require_few_tokens(self._ids(ids), decoder.graph.context)
        return decoder.step([Feed(decoder.sequence(), checked, outputs=len(checked))])

    def _encode_prompt(self, prompt: str | Messages, as_raw_text: bool) -> list[int]:
        context = self._decoder.graph.context
        if not as_raw_text:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            ids = self._template.encode(messages, context)
        elif isinstance(prompt, str):
            self._tokenizer.require_room(prompt, context)
            ids = self.encode(prompt)
        else:
            plain_messages(prompt, context)
            cause = "raw=True takes" if self._template.source else "This model has no chat template, so it takes"
            raise ValueError(f"{cause} one string to continue, and no messages.")
        return limits.require_few_tokens(self._ids(ids), context)

    def _ids(self, ids: ArrayLike) -> list[int]:
        array = np.asarray(ids)
        count = self._decoder.graph.vocabulary
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise TypeError(f"ids must be a list of integers, not {array.dtype} of shape {list(array.shape)}.")
        if len(outside := array[(array < 0) | (array >= count)]):
            raise ValueError(f"Token ids must be from 0 to {count - 1} for this model, but one is {outside[0]}.")
        return list(array.tolist())

    def _tokens(self, prompt: list[int], max_tokens: int, sampler: Sampler) -> Iterator[int]:
        ends = self._conventions.ends
        chat = self._last_chat.take(prompt)
        self._timing = timing = Timing(len(prompt) - len(chat.sequence.ids))
        try:
            for step in range(min(max_tokens, self._decoder.graph.context - len(prompt) + 1)):
                start = time.perf_counter()
                if not step:
                    chat.read_ahead(prompt)
                    fresh = prompt[len(chat.sequence.ids) :]
                fresh = [sampler(self._decoder.step([Feed(chat.sequence, fresh)])[0])]
                if step:
                    timing.steps = step
                    timing.step_seconds += time.perf_counter() - start
                else:
                    timing.prompt_seconds = time.perf_counter() - start
                    chat.begin_answer()
                if fresh[0] in ends:
                    timing.finished = True
                    return
                timing.new_tokens += 1
                yield fresh[0]
            timing.filled_context = timing.new_tokens < max_tokens
        finally:
            self._last_chat.keep(chat)
