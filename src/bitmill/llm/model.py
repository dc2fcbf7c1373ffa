"""A language model, ready to answer."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bitmill.llm.chat import ChatTemplate, Messages, named_token
from bitmill.llm.checkpoint import Checkpoint
from bitmill.llm.decoder import Decoder
from bitmill.llm.kv_cache import KvCache
from bitmill.llm.sampling import Sampler, check_stops, until
from bitmill.llm.tokenizer import Tokenizer
from bitmill.quant import checks
from bitmill.quant.floats import Floats

# Chat models end a turn with these, and their settings often name only the end of a document.
_ENDS_OF_TURN = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|endoftext|>", "<|end_of_text|>", "<|return|>", "<|call|>")


@dataclass
class Timing:
    prompt_tokens: int = 0
    prompt_seconds: float = 0
    new_tokens: int = 0
    new_seconds: float = 0
    finished: bool = False  # By the model's own choice.


class Model:
    """Made by `bitmill.load`. Several threads may use it at once."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, decoder: Decoder) -> None:
        self._tokenizer, self._decoder, self._generation = tokenizer, decoder, checkpoint.text.generation_config
        self._template = ChatTemplate(checkpoint.text.tokenizer_config, tokenizer)
        named = [settings.get("eos_token_id", (int, list), []) for settings in (checkpoint.config, self._generation)]
        self._ends = {id for ids in named for id in (ids if isinstance(ids, list) else [ids]) if isinstance(id, int)}
        self._ends |= {tokenizer.specials[token] for token in _ENDS_OF_TURN if token in tokenizer.specials}
        if (end := tokenizer.id_of(named_token(checkpoint.text.tokenizer_config, "eos_token") or "")) is not None:
            self._ends.add(end)
        self._spare_cache: list[KvCache] = []  # The last call's, which the next turn of a chat continues.
        self._timing = Timing()

    @property
    def bits_per_weight(self) -> float:
        """What the matrices really take, scales and zero points included."""
        return self._decoder.bits_per_weight

    def generate(
        self,
        prompt: str | Messages,
        *,
        max_tokens: int = 256,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        raw: bool = False,
    ) -> str:
        """The answer to a string, or to a list of {"role": ..., "content": ...} messages.

        The prompt goes through the model's chat template, if it has one, unless `raw`. A setting that is
        None is the model's own. `temperature=0` always takes the likeliest token, and `top_k=0` sets no limit.
        """
        settings: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        return "".join(self.stream(prompt, max_tokens=max_tokens, stop=stop, raw=raw, **settings))

    def stream(
        self,
        prompt: str | Messages,
        *,
        max_tokens: int = 256,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        raw: bool = False,
    ) -> Iterator[str]:
        """As `generate`, in pieces as they come."""
        sampler = Sampler(self._generation, temperature, top_k, top_p, seed)
        max_tokens, stops = checks.integer("max_tokens", max_tokens, 0, 2**31), check_stops(stop)
        continues = raw or not self._template.source
        ids = self._within_context(self._ids(self._encode_prompt(prompt, continues)))
        if not ids:
            raise ValueError("The prompt is empty. Give the model some text to continue.")
        return until(self._tokenizer.pieces(self._tokens(ids, max_tokens, sampler), ids if continues else ()), stops)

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
        return decoder.logits(decoder.hidden_states(self._within_context(self._ids(ids)), KvCache(decoder.config)))

    def _encode_prompt(self, prompt: str | Messages, as_raw_text: bool) -> list[int]:
        if isinstance(prompt, str):
            return self.encode(prompt) if as_raw_text else self._template.encode([{"role": "user", "content": prompt}])
        valid = isinstance(prompt, Sequence) and len(prompt) > 0
        if not valid or not all(
            isinstance(m, Mapping) and isinstance(m.get(key), str) for m in prompt for key in ("role", "content")
        ):
            raise TypeError('prompt must be a string, or a list of {"role": str, "content": str} messages.')
        if as_raw_text:
            cause = "raw=True takes" if self._template.source else "This model has no chat template, so it takes"
            raise ValueError(f"{cause} one string to continue, and no messages.")
        return self._template.encode(prompt)

    def _ids(self, ids: ArrayLike) -> list[int]:
        array, count = np.asarray(ids), self._decoder.config.vocabulary
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise TypeError(f"ids must be a list of integers, not {array.dtype} of shape {list(array.shape)}.")
        if len(outside := array[(array < 0) | (array >= count)]):
            raise ValueError(f"Token ids must be from 0 to {count - 1} for this model, but one is {outside[0]}.")
        return list(array.tolist())

    def _within_context(self, ids: list[int]) -> list[int]:
        if len(ids) > (context := self._decoder.config.context):
            raise ValueError(f"The prompt is {len(ids):,} tokens, and this model's context is {context:,}. Shorten it.")
        return ids

    def _tokens(self, prompt: list[int], max_tokens: int, sampler: Sampler) -> Iterator[int]:
        try:
            cache = self._spare_cache.pop()
        except IndexError:
            cache = KvCache(self._decoder.config)
        cache.keep_common_start(prompt)
        fresh = prompt[len(cache.ids) :]
        self._timing = timing = Timing(len(fresh))
        try:
            for step in range(min(max_tokens, self._decoder.config.context - len(prompt) + 1)):
                start = time.perf_counter()
                fresh = [sampler(self._decoder.next_logits(fresh, cache))]
                if step:
                    timing.new_tokens, timing.new_seconds = step, timing.new_seconds + time.perf_counter() - start
                else:
                    timing.prompt_seconds = time.perf_counter() - start
                if fresh[0] in self._ends:
                    timing.finished = True
                    return
                yield fresh[0]
        finally:
            self._spare_cache[:] = [cache]
