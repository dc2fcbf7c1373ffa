"""Chooses each token's k experts, best first, and their weights. By default a tie goes to the higher index.

softmax      the softmax over all experts, or over the chosen ones if normalized
sigmoid      each expert's sigmoid, divided by the chosen ones' sum if normalized
given        as sigmoid, with the weights supplied by the caller
sparsemixer  each choice's softmax among the remaining logits that are close to its own
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bitmill.quant.floats import Floats
from bitmill.runtime.calls import Call, RowsOf
from bitmill.runtime.places import Argument, Buffer, Place
from bitmill.runtime.plan import Plan
from bitmill.runtime.rowwise import alone, row_function
from bitmill.runtime.step import RowStep, Step
from bitmill.simd import jit
from bitmill.simd.builder import Builder
from bitmill.simd.numerics import exp, sigmoid
from bitmill.simd.records import Field, Record
from bitmill.simd.types import F32, FLOATS, I32, I64
from bitmill.simd.values import Value

_MIXER_CLOSENESS = 2 * 0.01  # Twice Phi-MoE's jitter.
_EXCLUDED = -(2**63)
_ABOVE_ALL = 2**63 - 1


@dataclass(frozen=True, eq=False)
class Router:
    experts: int
    k: int
    scoring: str = "softmax"
    normalize: bool = True
    bias: Floats | None = None
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    gains: Floats | None = None  # A further factor for each expert.
    ties_to_lower: bool = False

    def __call__(self, logits: Floats) -> tuple[NDArray[np.int32], Floats]:
        """Returns each token's experts and their weights."""
        places = (Argument(self.experts), Argument(self.k, I32), Argument(self.k))
        chosen = np.empty((len(logits), self.k), np.int32)
        weights = np.empty((len(logits), self.k), np.float32)
        Plan([self.step(*places)], *places)(len(logits), logits, chosen, weights)
        return chosen, weights

    def step(self, logits: Place, experts: Place, weights: Place, given_weights: Place | None = None) -> Step:
        outputs = {"experts": experts, "weights": weights, "ranks": _ranks(self.experts)}
        operands = _Call.bind(logits=logits, given_weights=given_weights or logits, **outputs)
        settings = _Routing.fill(
            experts=self.experts,
            k=self.k,
            bias=self.bias,
            groups=self.groups,
            top_groups=self.top_groups,
            scale=self.scale,
            gains=self.gains,
        )
        is_grouped = self.top_groups < self.groups
        function = jit.native(
            route, self.scoring, self.normalize, self.bias is not None, is_grouped, self.ties_to_lower
        )
        return alone(RowStep(function, settings, operands, list(outputs.values()), self.experts * self.k))


@functools.cache
def _ranks(experts: int) -> Buffer:
    """Returns room for a rank for each expert, and one for each group. All of a plan's routers share it."""
    return Buffer(2 * experts, I64)


class _Call(Call):
    logits = RowsOf(F32)
    experts = RowsOf(I32)
    weights = RowsOf(F32)
    given_weights = RowsOf(F32)
    ranks = RowsOf(I64)


class _Routing(Record):
    experts = Field()
    k = Field()
    bias = Field(FLOATS)
    groups = Field()
    top_groups = Field()
    scale = Field(F32)
    gains = Field(FLOATS)


def route(b: Builder, scoring: str, normalize: bool, biased: bool, grouped: bool, ties_to_lower: bool) -> None:
    flip = 0xFFFFFFFF if ties_to_lower else 0  # A rank ends in the index, or in its complement.

    def index_of(rank: Value) -> Value:
        return rank & 0xFFFFFFFF ^ flip

    with row_function(b, _Call) as (call, token, _):
        job = _Routing(call.settings)
        count = job.experts
        k = job.k
        logits = call.logits[token]
        chosen = call.experts[token]
        weights = call.weights[token]
        ranks = call.ranks[token]

        maximum = b.variable(logits[0])
        poison = b.variable(b.constant(F32, 0))
        with b.loop(0, count) as e:
            maximum.value = maximum.value.max(logits[e])
            poison.value = logits[e].ne(logits[e]).select(logits[e], poison.value)
        everyone = b.variable(b.constant(F32, 0))
        if scoring == "softmax" and (biased or not normalize):
            with b.loop(0, count) as e:
                everyone.value += exp(logits[e] - maximum.value)

        def score(e: Value) -> Value:
            if scoring == "given":
                return call.given_weights[token][e]
            return sigmoid(logits[e]) if scoring == "sigmoid" else exp(logits[e] - maximum.value) / everyone.value

        def merit(e: Value) -> Value:
            # Scores rise with logits, and logits still differ where scores have saturated.
            return score(e) + job.bias[e] if biased else logits[e]

        with b.loop(0, count) as e:
            ranks[e] = _rank(merit(e), e ^ flip)
        if grouped:
            size = count // job.groups
            group_ranks = ranks + count
            with b.loop(0, job.groups) as group:
                members = ranks + group * size
                first = _best_below(b, members, size, b.constant(I64, _ABOVE_ALL))
                worth = merit(index_of(first))
                if scoring == "sigmoid":  # DeepSeek-V3 adds a group's best two; V2's softmax takes its best.
                    second = (size > 1).select(_best_below(b, members, size, first), first)
                    value = merit if biased else score
                    worth = value(index_of(first)) + value(index_of(second))
                group_ranks[group] = _rank(worth, group ^ flip)
            cutoff = b.variable(_ABOVE_ALL)
            with b.loop(0, job.top_groups):
                cutoff.value = _best_below(b, group_ranks, job.groups, cutoff.value)
            with b.loop(0, count) as e, b.when(group_ranks[e // size] < cutoff.value):
                ranks[e] = _EXCLUDED

        last = b.variable(_ABOVE_ALL)
        chosen_maximum = b.variable(b.constant(F32, -math.inf))
        with b.loop(0, k) as slot:
            last.value = _best_below(b, ranks, count, last.value)
            chosen[slot] = index_of(last.value).to(I32)
            chosen_maximum.value = chosen_maximum.value.max(logits[chosen[slot]])

        total = b.variable(b.constant(F32, 0))
        with b.loop(0, k) as slot:
            e = chosen[slot].to(I64)
            if scoring == "sparsemixer":
                weights[slot] = _mixer_weight(b, logits, ranks, count, e)
            else:
                weights[slot] = (
                    exp(logits[e] - chosen_maximum.value) if scoring == "softmax" and normalize else score(e)
                )
            total.value += weights[slot]
        with b.loop(0, k) as slot:
            weight = weights[slot]
            if normalize and scoring != "sparsemixer":
                weight = total.value.ne(0).select(weight / total.value, 0)
            weights[slot] = weight * job.scale + poison.value
            with b.when(job.gains.ne(0)):
                weights[slot] *= job.gains[chosen[slot]]


def _rank(merit: Value, index: Value) -> Value:
    """An integer that sorts by merit, and then by index. Even a NaN has a place."""
    bits = (merit + 0).view(I32)  # Adding zero makes -0 equal 0.
    return (bits ^ bits >> 31 & 0x7FFFFFFF).max(1 - 2**31).to(I64) << 32 | index


def _best_below(b: Builder, ranks: Value, count: Value, ceiling: Value) -> Value:
    best = b.variable(_EXCLUDED)
    with b.loop(0, count) as i:
        best.value = best.value.max((ranks[i] < ceiling).select(ranks[i], _EXCLUDED))
    return best.value


def _mixer_weight(b: Builder, logits: Value, ranks: Value, count: Value, chosen: Value) -> Value:
    own = logits[chosen]
    total = b.variable(b.constant(F32, 0))
    with b.loop(0, count) as e:
        far = (own - logits[e]) / abs(logits[e]).max(own) > _MIXER_CLOSENESS
        with b.when(~far & (ranks[e] <= ranks[chosen])):
            total.value += exp(logits[e] - own)
    return 1 / total.value
