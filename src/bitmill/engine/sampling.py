"""Samples the next token, and gives the log-probabilities of tokens."""

import ctypes
import functools
import math
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitmill.kernels.sampling import draw
from bitmill.kernels.sampling.records import NOT_FINITE, NOTHING_ALLOWED, Draw, Settings
from bitmill.quant.floats import Floats
from bitmill.runtime.places import Argument
from bitmill.runtime.plan import Plan
from bitmill.simd import jit
from bitmill.simd.records import Memory
from bitmill.simd.target import Target
from bitmill.simd.types import I64
from bitmill.text.generation_config import GenerationConfig
from bitmill.text.sampling_params import SamplingParams

Draws = NDArray[np.int64]  # A `Draw` in each row.
DRAWS = Argument(len(Draw.fields), I64)

# It keeps the GIL, since getting that back could take longer than the sum.
_TotalOdds = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
_LOGITS, _TOKEN, _CONFIDENCE = map(list(Draw.fields).index, ("logits", "token", "confidence"))
_COLDEST = 1e-30
_NO_LIMIT = 1 << 40
_PROBLEMS = {
    NOTHING_ALLOWED: "No token is allowed here: the model suppresses all that the constraint permits.",
    NOT_FINITE: "The model's output is not finite, so its weights are damaged or overflow float32.",
}


class TokenLogprobs(NamedTuple):
    """A token's log-probability by the model's own distribution, before any setting changes it."""

    token: int
    logprob: float
    is_likeliest: bool
    top_logprobs: tuple[tuple[int, float], ...]  # The likeliest tokens and their log-probabilities, best first.


class Sampler:
    """Describes the draws of the tokens that follow one prompt. The model's native call then makes them.

    The random numbers for a token depend only on the seed and its position.
    """

    def __init__(
        self, params: SamplingParams, generation: GenerationConfig, seed: int | None, prompt_length: int
    ) -> None:
        """`params` has the model's own values filled in."""
        self._params: Any = params  # None of its numbers is None any more.
        self._generation = generation
        self._prompt_length = prompt_length
        self._seed = secrets.randbits(64) if seed is None else seed
        self._has_penalty = params.repetition_penalty != 1 or bool(params.presence_penalty or params.frequency_penalty)
        self._history = np.zeros(0, np.int32)
        self._settled = 0  # So much of the history is the request's own tokens.

    @property
    def is_greedy(self) -> bool:
        return not self._params.temperature

    def draws(self, tokens: list[int], draft: Sequence[int], vocabulary: int, wants_confidence: bool = False) -> Draws:
        """Returns the draw after the request's `tokens`, and after each draft token. They hold until the next call."""
        settings = self._settings.address
        history = self._history_of(tokens, draft) if self._has_penalty else 0
        positions = range(len(tokens), len(tokens) + len(draft) + 1)
        return np.array(
            [(settings, each, history, vocabulary, wants_confidence, 0, 0, 0) for each in positions], np.int64
        )

    def __call__(self, logits: Floats, tokens: list[int]) -> int:
        """Returns the token after these, from logits that the model's own call did not sample."""
        assert logits.dtype == np.float32 and logits.flags.c_contiguous
        draws = self.draws(tokens, (), len(logits))
        _plan_for(len(logits), jit.current_target())(1, logits, draws)
        return int(draws[0, _TOKEN])

    @functools.cached_property
    def _settings(self) -> Memory:
        params = self._params
        window = self._generation.penalty_window
        biased, biases = params.logit_bias_arrays
        if suppressed := [id for id in self._generation.suppressed if 0 <= id < 2**31]:
            biased = np.append(biased, np.array(suppressed, np.int32))
            biases = np.append(biases, np.full(len(suppressed), -np.inf, np.float32))
        return Settings.fill(
            seed=(self._seed + 2**63) % 2**64 - 2**63,
            inverse_temperature=0 if self.is_greedy else max(1 / max(params.temperature, _COLDEST), _COLDEST),
            top_k=min(params.top_k, _NO_LIMIT),
            top_p=params.top_p,
            min_p=params.min_p,
            biased=biased,
            biases=biases,
            bias_count=len(biased),
            repetition_penalty=params.repetition_penalty,
            penalty_window=_NO_LIMIT if window is None else window,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            prompt_length=self._prompt_length,
        )

    def _history_of(self, tokens: list[int], draft: Sequence[int]) -> int:
        length = len(tokens) + len(draft)
        if length >= len(self._history):
            self._history = np.pad(self._history, (0, length + 1))
        self._history[self._settled : length] = [*tokens[self._settled :], *draft]
        self._settled = len(tokens)
        return self._history.ctypes.data


def no_draws(rows: int) -> Draws:
    return np.zeros((rows, DRAWS.width), np.int64)


def tokens_drawn(draws: Draws, logits: Floats) -> list[int | None]:
    """Returns each row's token, or None where it was not drawn from that row of these logits."""
    first = logits.ctypes.data
    size = logits.strides[0]
    return [each[_TOKEN] if each[_LOGITS] == first + row * size else None for row, each in enumerate(draws.tolist())]


def token_and_confidence(draws: Draws) -> tuple[int, float]:
    """Returns the results of the last draw."""
    return int(draws[-1, _TOKEN]), float(draws[-1, _CONFIDENCE:].view(np.float32)[0])


def checked(token: int) -> int:
    if token < 0:
        raise ValueError(_PROBLEMS[token])
    return token


@functools.cache
def _plan_for(vocabulary: int, _: Target) -> Plan:
    logits = Argument(vocabulary)
    return Plan([draw.step(logits, DRAWS)], logits, DRAWS)


def logprobs_of(logits: Floats, token: int, top_logprobs: int) -> TokenLogprobs:
    assert logits.dtype == np.float32 and logits.flags.c_contiguous
    best = int(logits.argmax())
    if not abs(logits[best]) < 1e38:
        raise ValueError(_PROBLEMS[NOT_FINITE])
    total = np.empty(1, np.float32)
    _TotalOdds(jit.native(draw.total_odds))(logits.ctypes.data, len(logits), best, total.ctypes.data)
    log_total = float(logits[best]) + math.log(total[0])
    others = tuple((id, float(logits[id]) - log_total) for id in _largest(logits, top_logprobs))
    return TokenLogprobs(token, float(logits[token]) - log_total, token == best, others)


def _largest(logits: Floats, count: int) -> list[int]:
    if not count:
        return []
    sample = logits[::16] if len(logits) >= 16 * count else logits
    candidates = np.flatnonzero(logits >= np.partition(sample, -min(count, len(sample)))[-count:][0])
    return list(candidates[np.argsort(-logits[candidates], kind="stable")[:count]].tolist())
