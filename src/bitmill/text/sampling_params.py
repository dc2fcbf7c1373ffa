"""All that a caller can ask of an answer."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill.base import checks
from bitmill.base.options import Option, options_of
from bitmill.text.stops import check_stops

MAX_TOP_LOGPROBS = 20
MIN_TOP_P = 1e-9  # It stands for the 0 of other programs, which keeps only the likeliest token.


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """A field with an `Option` is also a flag of `run`, a name for `/set`, and a field of every HTTP API.

    If it has a neutral value, a model's generation_config.json may state it too, and None means the model's own.
    """

    temperature: float | None = Option(float, "0 takes the likeliest token.", minimum=0, neutral=0).field()
    top_k: int | None = Option(int, "Keep the k likeliest tokens. 0 keeps all.", 0, 2**31, neutral=0).field()
    top_p: float | None = Option(
        float, "Keep the likeliest tokens, up to this probability.", 0, 1, excludes_minimum=True, neutral=1
    ).field()
    min_p: float | None = Option(float, "Drop tokens below this share of the likeliest.", 0, 1, neutral=0).field()
    repetition_penalty: float | None = Option(float, "1 is none.", 0, excludes_minimum=True, neutral=1).field()
    presence_penalty: float | None = Option(float, "0 is none.", -100, 100, neutral=0).field()
    frequency_penalty: float | None = Option(float, "0 is none.", -100, 100, neutral=0).field()
    seed: int | None = Option(int, "Makes sampling repeatable.", 0, 2**64).field()

    # None goes on until the context is full. The default is 256, or None if the answer's form is enforced.
    max_tokens: int | EllipsisType | None = ...
    logit_bias: Mapping[int, float] | None = None
    stop: str | Sequence[str] | None = None
    ignore_eos: bool = False
    penalty_last_n: int | None = None  # The repetition penalty sees so many tokens, or with -1 all.
    logprobs: bool = False
    top_logprobs: int = 0

    raw: bool = False  # Continue the text, with no chat template.
    suffix: str | None = None  # Fill in the middle, between the prompt and this.
    template_args: Mapping[str, Any] | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool = True
    json_schema: Mapping[str, Any] | None = None
    strict: bool = True  # False leaves out what of json_schema cannot be enforced, which is otherwise refused.
    regex: str | None = None
    cache_salt: str | None = None  # Only requests with the same one share the prefix cache.

    def __post_init__(self) -> None:
        own = vars(self)
        own |= {name: each.checked_number(name, own[name]) for name, each in NUMBERS.items() if own[name] is not None}
        if self.max_tokens is not None and self.max_tokens is not ...:
            own["max_tokens"] = checks.integer("max_tokens", self.max_tokens, 0, 2**31)
        own["top_logprobs"] = checks.integer("top_logprobs", self.top_logprobs or 0, 0, MAX_TOP_LOGPROBS)
        own["stop"] = check_stops(() if self.stop is None else self.stop)
        own["logit_bias"] = None if self.logit_bias is None else _checked_biases(self.logit_bias)
        if self.penalty_last_n is not None:
            own["penalty_last_n"] = checks.integer("penalty_last_n", self.penalty_last_n, -1, 2**31)
        for name in ("cache_salt", "suffix"):
            if not isinstance(own[name], str | None):
                raise TypeError(f"{name} must be a string, not {type(own[name]).__name__}.")

    @functools.cached_property
    def logit_bias_arrays(self) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        biases = self.logit_bias or {}
        return np.fromiter(biases.keys(), np.int32), np.fromiter(biases.values(), np.float32)


NUMBERS = options_of(SamplingParams)
NEUTRAL: dict[str, Any] = {name: each.neutral for name, each in NUMBERS.items() if each.neutral is not None}


def _checked_biases(given: Any) -> dict[int, float]:
    if not isinstance(given, Mapping):
        raise TypeError(f"logit_bias must be a dict from token ids to numbers, not {type(given).__name__}.")
    ids = (int(id) if isinstance(id, str) and id.isdecimal() else id for id in given)  # JSON's keys are strings.
    return {
        checks.integer("A token in logit_bias", id, 0, 2**31): checks.number("logit_bias", bias)
        for id, bias in zip(ids, given.values(), strict=True)
    }
