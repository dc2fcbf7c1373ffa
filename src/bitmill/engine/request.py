"""One answer in the making. It is given rows of logits, and knows nothing of batches, caches or draft tokens."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from bitmill.engine import sampling
from bitmill.engine.kv_cache.block_keys import ExtraKeys
from bitmill.engine.sampling import Sampler, TokenLogprobs, logprobs_of
from bitmill.engine.vision.prompt_images import PromptImages
from bitmill.quant.floats import Floats
from bitmill.text.grammars.constraint import Constraint
from bitmill.text.output_parser import Delta, OutputParser
from bitmill.text.tokenizers.detokenizer import Detokenizer


class EngineRequest:
    """The state of any work that the engine runs. It waits, runs, may be preempted and wait again, and is then done."""

    finish_reason = ""  # "stop", "length", "tool_calls", "cancelled" or "error".
    error: Exception | None = None
    is_aborted = False

    @property
    def is_done(self) -> bool:
        return bool(self.finish_reason)

    def fail(self, error: Exception) -> None:
        self.error = error
        self.finish_reason = "error"

    def raise_any_error(self) -> None:
        if self.error:
            raise self.error


class TokenOutput(NamedTuple):
    """What one token adds to an answer."""

    delta: Delta
    logprobs: TokenLogprobs | None
    is_reasoning: bool = False  # The markers around reasoning count too.

    @property
    def raw(self) -> str:
        return self.delta.raw


class PhaseTiming(NamedTuple):
    tokens: int
    seconds: float
    per_second: float  # 0 if it took no time.

    @staticmethod
    def of(tokens: int, timed_tokens: int, seconds: float) -> "PhaseTiming":
        return PhaseTiming(tokens, seconds, timed_tokens / seconds if seconds else 0)


@dataclass(eq=False)
class Request(EngineRequest):
    """The thread that runs a step writes to it. Others read `is_done` first, and then its lists, which only grow."""

    tokens: list[int]  # The prompt, and then the answer.
    max_tokens: int
    sampler: Sampler
    eos_ids: Collection[int]
    detokenizer: Detokenizer
    parser: OutputParser
    extra_keys: ExtraKeys
    images: PromptImages | None = None
    constraint: Constraint | None = None  # It may be shared until the first token.
    top_logprobs: int | None = None  # With None, no token gets its logprobs.
    prompt_logprobs_from: int | None = None  # The prompt's tokens get their logprobs too, from this one on.
    must_be_whole: bool = False  # Its form is enforced, and only the context can cut it short.
    fills_prefix_cache: bool = True

    outputs: list[TokenOutput] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    cached_tokens: int = 0
    computed_tokens: int = 0  # Of the prompt's, the cached ones included.
    drafted_tokens: int = 0  # That speculative decoding verified,
    accepted_tokens: int = 0  # and that proved right.
    eos_id: int | None = None  # The token that ended the answer, if one did.

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self._unpublished: list[tuple[int, Floats | None]] = []
        self.started = self.first_token_time = self.last_token_time = time.perf_counter()
        self._finish_if_idle()

    @property
    def answer_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def prompt(self) -> list[int]:
        return self.tokens[: self.prompt_length]

    @property
    def tokens_with_eos(self) -> list[int]:
        return self.tokens + ([] if self.eos_id is None else [self.eos_id])

    @property
    def prefill_timing(self) -> PhaseTiming:
        computed = self.prompt_length - self.cached_tokens
        return PhaseTiming.of(computed, computed, self.first_token_time - self.started)

    @property
    def decode_timing(self) -> PhaseTiming:
        """The answer's first token comes with the prompt. Unless it was cut short, an EOS token took a step too."""
        steps = self.answer_length - (self.finish_reason == "length")
        return PhaseTiming.of(self.answer_length, steps, self.last_token_time - self.first_token_time)

    @property
    def reasoning_tokens(self) -> int:
        return sum(output.is_reasoning for output in self.outputs)

    @property
    def next_row(self) -> int:
        """The position whose logits it takes next."""
        unscored = (
            self.prompt_length
            if self.prompt_logprobs_from is None
            else self.prompt_logprobs_from + len(self.prompt_logprobs)
        )
        return (unscored if unscored < self.prompt_length else len(self.tokens)) - 1

    @property
    def needed(self) -> int:
        """The number of the request's tokens that the model must compute."""
        return len(self.tokens) - (not self.max_tokens)

    @property
    def is_sampled_freely(self) -> bool:
        """Whether its next rows are all for sampling, with no grammar to consult between them."""
        return not self.constraint and self.next_row == len(self.tokens) - 1 and self.max_tokens > 0

    def take(self, logits: Floats, drawn: int | None = None) -> None:
        """Takes its next row, and the token that was drawn from it, if any. `publish` then makes that token's text."""
        if (following := self.next_row + 1) < len(self.tokens):
            self.prompt_logprobs.append(logprobs_of(logits, self.tokens[following], self.top_logprobs or 0))
            self._finish_if_idle()
            return
        token = sampling.checked(self._sample(logits) if drawn is None else drawn)
        self.last_token_time = time.perf_counter()
        if not self.answer_length:
            self.first_token_time = self.last_token_time
        if token in self.eos_ids:
            self.eos_id = token
            self._finish("stop")
            return
        self.tokens.append(token)
        self._unpublished.append((token, None if self.top_logprobs is None else logits))
        if self.parser.has_stop_strings:
            self.publish()
        if self.parser.stop_string or (self.constraint and self.constraint.is_complete_after(token)):
            self._finish("stop")
        elif self.answer_length >= self.max_tokens:
            self._finish("length")

    def publish(self) -> None:
        """Gives the new tokens their outputs. No step needs those, so this may run beside the next one."""
        while self._unpublished:
            token, logits = self._unpublished.pop(0)
            logprobs = None if logits is None else logprobs_of(logits, token, self.top_logprobs or 0)
            was_thinking = self.parser.is_thinking
            delta = self.parser.read(self.detokenizer.add(token))
            self.outputs.append(TokenOutput(delta, logprobs, was_thinking or self.parser.is_thinking))

    def raise_if_cut(self) -> None:
        """Refuses half an enforced answer, for a caller who gets only the text and cannot see the finish reason."""
        if self.must_be_whole and self.finish_reason == "length":
            raise ValueError(
                f"The context was full after {self.answer_length:,} tokens, before the answer had its required form. "
                "Shorten the prompt, or bound the form, as with maxLength and maxItems."
            )

    def _sample(self, logits: Floats) -> int:
        if self.constraint:
            self.constraint = self.constraint if self.answer_length else self.constraint.fork()
            logits = logits if self.top_logprobs is None else logits.copy()
            self.constraint.forbid(logits)
        return self.sampler(logits, self.tokens)

    def _finish_if_idle(self) -> None:
        if not self.max_tokens and self.next_row >= self.needed:
            self._finish("length")

    def _finish(self, reason: str) -> None:
        self.publish()
        delta = self.parser.read(self.detokenizer.rest(), ending=reason)
        self.outputs.append(TokenOutput(delta, None))
        self.constraint = None
        reason = "stop" if self.parser.stop_string else reason
        self.finish_reason = "tool_calls" if delta.tool_calls and reason == "stop" else reason
