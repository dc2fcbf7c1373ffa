"""Draws a token from each row of logits, by the Gumbel-max trick in its form as a race.

    odds[i] = e**((logit[i] - best) / temperature), or 0 outside the top k
    token   = the i with the most  odds[i] / time[i],  where time[i] is exponentially distributed

A token's time depends only on the seed, the position and the token. So a draft model with nearly the same odds nearly
always draws the same one (Daliri et al., "Coupling without Communication and Drafter-Invariant Speculative Decoding").

If the tokens that are likelier than the winner already have `top_p` of the mass, they race again alone. That leaves
the same winner as cutting the tail off first.
"""

import math

from bitmill.kernels.sampling.penalties import penalized
from bitmill.kernels.sampling.records import NOT_FINITE, NOTHING_ALLOWED, Draw, Settings
from bitmill.kernels.sampling.top_k import LOWEST, list_contenders
from bitmill.kernels.vectors import LANES, each_vector, row_sum
from bitmill.runtime.calls import Call, RowsOf, parallel, share
from bitmill.runtime.places import Place
from bitmill.runtime.step import Step
from bitmill.simd import jit, numerics
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.types import F32, FLOATS, I32, I64, U32, Type
from bitmill.simd.values import Value

_U64 = Type("unsigned", 64)
_LARGEST = 1e38
_SCRATCH_FLOATS = 4  # For each token, in each task.
_SCRATCH_BYTES = 32 << 20  # That bounds the tasks.


class _Call(Call):
    logits = RowsOf(F32)
    draws = RowsOf(I64)


class _Sizes(Record):
    vocabulary = Field()
    max_tasks = Field()


def step(logits: Place, draws: Place) -> Step:
    """`draws` has a `Draw` for each row. The logits stay as they are."""
    task_bytes = _SCRATCH_FLOATS * logits.width * F32.nbytes
    max_tasks = min(max(_SCRATCH_BYTES // task_bytes, 1), 32)
    sizes = _Sizes.fill(vocabulary=logits.width, max_tasks=max_tasks)
    return Step(jit.native(sample), sizes, _Call.bind(logits=logits, draws=draws), fixed_scratch=max_tasks * task_bytes)


def sample(b: Builder) -> None:
    call = _Call.parameter(b)
    tasks = call.rows.min(call.threads).min(_Sizes(call.settings).max_tasks)
    with parallel(b, call, tasks, tasks) as (b, call, task, (tasks,)), b.loop(*share(call.rows, task, tasks)) as row:
        width = _Sizes(call.settings).vocabulary
        scratch = [call.scratch.view(F32) + (task * _SCRATCH_FLOATS + part) * width for part in range(_SCRATCH_FLOATS)]
        draw = Draw(call.draws[row])
        with b.when(draw.settings.ne(0)):
            draw.logits = call.logits[row]
            _sample_row(b, draw, *scratch)


def _sample_row(b: Builder, draw: Draw, copy: Value, odds: Value, contenders: Value, tokens: Value) -> None:
    count = draw.vocabulary
    logits = penalized(b, draw, draw.logits, copy, odds)
    best = _largest(b, logits, count)
    is_sound = abs(best) < _LARGEST
    is_greedy = Settings(draw.settings).inverse_temperature.eq(0)
    draw.token = best.eq(-math.inf).select(NOTHING_ALLOWED, NOT_FINITE)
    with b.when(is_sound & is_greedy):
        draw.token = _first_index_of(b, logits, count, best)
        with b.when(draw.wants_confidence.ne(0)):
            draw.confidence = 1 / _total_odds(b, logits, count, best)
    with b.when(is_sound & ~is_greedy):
        _draw(b, draw, logits, best, odds, contenders, tokens.view(I32))


def _largest(b: Builder, logits: Value, count: Value) -> Value:
    """Returns infinity if any is NaN."""
    largest = {lanes: b.variable(b.constant(F32[lanes], -math.inf)) for lanes in (4 * LANES, 1)}
    for i, lanes in each_vector(b, count, 4 * LANES):
        x = (logits + i).load(lanes)
        largest[lanes].value = largest[lanes].value.max(x.ne(x).select(math.inf, x))
    return largest[4 * LANES].value.fold(Value.max).max(largest[1].value)


def _first_index_of(b: Builder, logits: Value, count: Value, best: Value) -> Value:
    first = b.variable(0)
    for lanes in (4 * LANES, 1):
        with b.forever() as searching:
            searching.leave_if(first.value + lanes > count)
            searching.leave_if((logits + first.value).load(lanes).fold(Value.max).eq(best))
            first.value += lanes
    return first.value


def _total_odds(b: Builder, logits: Value, count: Value, best: Value) -> Value:
    return row_sum(b, count, lambda total, i, lanes: total + numerics.exp((logits + i).load(lanes) - best))


def total_odds(b: Builder) -> None:
    """f(logits, count, the best one's index, out): out[0] = the sum of all odds at a temperature of 1."""
    logits = b.parameter(FLOATS)
    count = b.parameter(I64)
    best = logits[b.parameter(I64)]
    b.parameter(FLOATS).store(_total_odds(b, logits, count, best))


def _draw(b: Builder, draw: Draw, logits: Value, best: Value, odds: Value, contenders: Value, tokens: Value) -> None:
    settings = Settings(draw.settings)
    is_limited = (settings.top_k > 0) & (settings.top_k < draw.vocabulary)
    minimum = b.variable(b.constant(F32, LOWEST))
    listed = b.variable(draw.vocabulary)
    with b.when(is_limited):
        listed.value = list_contenders(b, logits, draw.vocabulary, settings.top_k, odds, contenders, tokens)
        minimum.value = odds[0]
    count = listed.value
    logits = is_limited.select(contenders, logits)
    inverse_temperature = settings.inverse_temperature
    for i, lanes in each_vector(b, count):
        x = (logits + i).load(lanes)
        odds[i] = (x >= minimum.value).select(numerics.exp((x - best) * inverse_temperature), 0)

    nucleus = _mass(b, odds, count, b.constant(F32, 0)) * settings.top_p
    floor = b.variable(settings.min_p)
    key = _mixed(_mixed(settings.seed.view(_U64)) + draw.position.view(_U64))
    with b.forever() as racing:
        winner, draw.confidence = _race(b, odds, count, floor.value, is_limited.select(tokens, 0), key)
        draw.token = winner
        with b.when(is_limited):
            draw.token = tokens[winner].to(I64)
        floor.value = (odds[winner].view(I32) + 1).view(F32)  # The next float up.
        racing.leave_if((settings.top_p >= 1) | (floor.value > 1))
        racing.leave_if(_mass(b, odds, count, floor.value) < nucleus)


def _race(b: Builder, odds: Value, count: Value, floor: Value, tokens: Value, key: Value) -> tuple[Value, Value]:
    """Returns the index of the winner among the odds from `floor` up, and its share of its and the runner-up's speed.

    `tokens` has each index's token, or is null if they are the same.
    """
    winner = b.variable(0)
    fastest, second = (b.variable(b.constant(F32, 0)) for _ in range(2))
    uniforms = b.stack(F32, LANES)
    for first, lanes in each_vector(b, count):
        ids = b.variable(first.to(I32) + b.constant(I32[lanes], range(lanes) if lanes > 1 else 0))
        with b.when(tokens.ne(0)):
            ids.value = (tokens + first).load(lanes)
        uniform = _uniform(ids.value, key)
        own = (odds + first).load(lanes)
        # A time is at least its uniform number, which rules nearly all out without a logarithm.
        with b.when(((own >= floor).select(own, 0) - uniform * second.value).fold(Value.max) > 0):
            uniforms.store(uniform)
            with b.loop(first, first + lanes) as i, b.when(odds[i] >= floor):
                speed = odds[i] / -numerics.log1p(-uniforms[i - first])
                winner.value = (speed > fastest.value).select(i, winner.value)
                second.value = second.value.max(speed.min(fastest.value))
                fastest.value = fastest.value.max(speed)
    return winner.value, fastest.value / (fastest.value + second.value)


def _uniform(tokens: Value, key: Value) -> Value:
    """Returns a number above 0 and up to 1 for each token. MurmurHash3's finalizer takes each half of the key."""
    bits = tokens.view(U32)
    for half in (key, key >> 32):
        bits ^= half.to(U32)
        bits = (bits ^ bits >> 16) * 0x85EBCA6B
        bits = (bits ^ bits >> 13) * 0xC2B2AE35
        bits ^= bits >> 16
    return ((bits >> 1).view(I32).to(F32) + 0.5) * 2.0**-31


def _mixed(state: Value) -> Value:
    """SplitMix64's step."""
    z = state + 0x9E3779B97F4A7C15
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    z = (z ^ z >> 27) * 0x94D049BB133111EB
    return z ^ z >> 31


def _mass(b: Builder, odds: Value, count: Value, floor: Value) -> Value:
    """Returns the sum of the odds from `floor` up."""

    def add(total: Value, i: Value, lanes: int) -> Value:
        x = (odds + i).load(lanes)
        return total + (x >= floor).select(x, 0)

    return row_sum(b, count, add)
