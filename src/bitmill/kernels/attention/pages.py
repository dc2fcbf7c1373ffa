"""The layout of the KV cache, and the step that fills it.

A page holds 64 positions: their RoPE cosines and sines, and then for each layer and KV head

    keys:    [strip of 32 positions][dimension][position]     a lane is a position
    values:  [strip of 32 dimensions][position][dimension]    a lane is a dimension

in float16. Either way, attention multiplies whole lines of 32, and sums nothing across lanes.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bitmill import jit
from bitmill.kernels.rowwise.embedding import Token
from bitmill.kernels.rowwise.norm import rms_norm
from bitmill.kernels.vectors import LANES, each_vector
from bitmill.quant.floats import Floats
from bitmill.runtime.calls import Call, each_row
from bitmill.runtime.plan import Step
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Memory, Record
from bitmill.simd.types import BYTES, F32, FLOATS, U16
from bitmill.simd.values import Value

PAGE = 64
STRIP = 32
LARGEST_HEAD = 512
LARGEST_HALF = 65504


class Heads(Record):
    """One layer's attention. A row of input is all queries, then all keys, then all values."""

    queries = Field()
    kv_heads = Field()
    head_size = Field()
    offset = Field()  # Of this layer in a page.
    head_bytes = Field()
    window = Field()
    scale = Field(F32)
    clip = Field(F32)
    epsilon = Field(F32)
    norm_length = Field()  # Queries and keys are normalized in runs of a head, or whole if this is 0.
    query_norm = Field(FLOATS)
    key_norm = Field(FLOATS)
    sinks = Field(FLOATS)  # For each query head, the score of a position that has no value.

    def row(self, call: Call, row: Value) -> Value:
        return call.operand(0).view(F32) + row * (self.queries + self.kv_heads * 2) * self.head_size

    def keys_and_values(self, page: Value, head: Value) -> tuple[Value, Value]:
        keys = (page + (self.offset + head * self.head_bytes)).view(U16)
        return keys, keys + self.head_size * PAGE


@dataclass(frozen=True)
class PageLayout:
    layers: int
    kv_heads: int
    head_size: int

    @property
    def head_bytes(self) -> int:
        return 2 * PAGE * (self.head_size + -(-self.head_size // STRIP) * STRIP)

    def offset(self, layer: int) -> int:
        return 4 * PAGE * self.head_size + layer * self.kv_heads * self.head_bytes

    def rotations(self, page: NDArray[np.uint8]) -> Floats:
        """[position][cosine or sine][pair of dimensions]"""
        return page[: self.offset(0)].view(np.float32).reshape(PAGE, 2, self.head_size // 2)


def step(heads: Memory) -> Step:
    """Operands: queries, keys and values; each row's `Token`; the pages' addresses. Readies the queries in place."""
    return Step(jit.native(remember), heads)


def remember(b: Builder) -> None:
    def one(b: Builder, call: Call, row: Value) -> None:
        job, position = Heads(call.settings), Token(call.operand(1), row).position
        size, half, page = job.head_size, job.head_size // 2, call.operand(2).view(BYTES)[position // PAGE]
        queries = job.row(call, row)
        keys = queries + job.queries * size
        values = keys + job.kv_heads * size
        for x, heads, weights in ((queries, job.queries, job.query_norm), (keys, job.kv_heads, job.key_norm)):
            run = (job.norm_length > 0).select(job.norm_length, heads * size)
            with b.when(weights.ne(0)), b.loop(0, heads * size, run) as first:
                rms_norm(b, x + first, weights, x + first, run, job.epsilon)
        with b.when(job.clip > 0):
            for i, lanes in each_vector(b, (job.queries + job.kv_heads * 2) * size):
                queries[i] = (queries + i).load(lanes).min(job.clip).max(-job.clip)

        cosines = page.view(F32) + position % PAGE * size
        with b.loop(0, job.queries + job.kv_heads) as head:
            x, scale = queries + head * size, (head < job.queries).select(job.scale, 1)
            for i, lanes in each_vector(b, half):
                low, high, cos, sin = ((start + i).load(lanes) for start in (x, x + half, cosines, cosines + half))
                x[i], x[i + half] = (low * cos - high * sin) * scale, (high * cos + low * sin) * scale

        largest = {lanes: b.variable(b.constant(F32[lanes], 0)) for lanes in (LANES, 1)}
        for i, lanes in each_vector(b, job.kv_heads * 2 * size):
            largest[lanes].value = largest[lanes].value.max(abs((keys + i).load(lanes)))
        with b.when(largest[LANES].value.fold(Value.max).max(largest[1].value) > LARGEST_HALF):
            Token(call.operand(1), row).overflowed = 1

        within, halves = position % PAGE, b.stack(U16, LARGEST_HEAD)
        with b.loop(0, job.kv_heads) as head:
            stored_keys, stored_values = job.keys_and_values(page, head)
            for i, lanes in each_vector(b, size):
                halves[i] = b.target.to_half((keys + head * size + i).load(lanes))
                place = (i // STRIP * PAGE + within) * STRIP + i % STRIP
                stored_values[place] = b.target.to_half((values + head * size + i).load(lanes))
            with b.loop(0, size) as i:
                stored_keys[(within // STRIP * size + i) * STRIP + within % STRIP] = halves[i]

    call = Call.parameter(b)
    job = Heads(call.settings)
    each_row(b, call, call.rows, job.queries * job.head_size * 2, one)
