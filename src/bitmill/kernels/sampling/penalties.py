"""Changes logits by a request's biases and penalties, in transformers' order."""

from collections.abc import Iterator
from contextlib import contextmanager

from bitmill.kernels.sampling.records import Draw, Settings
from bitmill.kernels.vectors import each_vector
from bitmill.simd.builder import Builder
from bitmill.simd.types import I64
from bitmill.simd.values import Value


def penalized(b: Builder, draw: Draw, logits: Value, copy: Value, spare: Value) -> Value:
    """Returns the logits themselves, or a changed `copy`. That and `spare` have a float for each token."""
    settings = Settings(draw.settings)
    has_changes = (settings.bias_count > 0) | draw.history.ne(0)
    with b.when(has_changes):
        for i, lanes in each_vector(b, draw.vocabulary):
            copy[i] = (logits + i).load(lanes)
        with b.loop(0, settings.bias_count) as index, b.when(settings.biased[index].to(I64) < draw.vocabulary):
            copy[settings.biased[index]] += settings.biases[index]
    with b.when(draw.history.ne(0)):
        _penalize_repetition(b, draw, copy, spare)
        _penalize_answer(b, draw, copy, spare)
    return has_changes.select(copy, logits)


def _penalize_repetition(b: Builder, draw: Draw, logits: Value, before: Value) -> None:
    """A token is penalized once, however often it came."""
    settings = Settings(draw.settings)
    penalty = settings.repetition_penalty
    first = (draw.position - settings.penalty_window).max(0)
    with _each_token(b, draw, first) as token:
        before[token] = logits[token]
    with _each_token(b, draw, first) as token:
        logits[token] = (before[token] > 0).select(before[token] / penalty, before[token] * penalty)


def _penalize_answer(b: Builder, draw: Draw, logits: Value, counts: Value) -> None:
    settings = Settings(draw.settings)
    first = settings.prompt_length
    with _each_token(b, draw, first) as token:
        counts[token] = 0
    with _each_token(b, draw, first) as token:
        counts[token] += 1
    with _each_token(b, draw, first) as token, b.when(counts[token] > 0):
        logits[token] -= settings.presence_penalty + settings.frequency_penalty * counts[token]
        counts[token] = 0


@contextmanager
def _each_token(b: Builder, draw: Draw, first: Value) -> Iterator[Value]:
    with b.loop(first, draw.position) as position:
        token = draw.history[position].to(I64)
        with b.when(token < draw.vocabulary):  # A draft model may know fewer.
            yield token
