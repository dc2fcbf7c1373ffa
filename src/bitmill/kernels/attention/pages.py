"""The layout of the KV cache, and the step that appends to it.

A page holds 64 positions of one layer. For each KV head it has

    keys:    [strip of 32 positions][dimension][position]     a lane is a position
    values:  [strip of 32 dimensions][position][dimension]    a lane is a dimension

in float16. Either way, attention multiplies whole lines of 32, and sums nothing across lanes.
"""

from dataclasses import dataclass

from bitmill import jit
from bitmill.kernels.tokens import Token, TokensCall
from bitmill.kernels.vectors import LANES, each_vector
from bitmill.runtime.calls import RowsOf, each_row
from bitmill.runtime.places import Place
from bitmill.runtime.plan import Step
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.types import F32, U16
from bitmill.simd.values import Value

PAGE = 64
STRIP = 32
LARGEST_HEAD = 512
LARGEST_HALF = 65504


@dataclass(frozen=True)
class Heads:
    queries: int
    kv_heads: int
    size: int

    @property
    def page_bytes(self) -> int:
        return self.kv_heads * 2 * PAGE * (self.size + -(-self.size // STRIP) * STRIP)


class Paged(Record):
    """Where one layer's keys and values are."""

    kv_heads = Field()
    head_size = Field()
    head_bytes = Field()
    layer = Field()  # Its column of the page tables.
    layers = Field()

    @staticmethod
    def fields_for(heads: Heads, layer: int, layers: int) -> dict[str, int]:
        sizes = {"kv_heads": heads.kv_heads, "head_size": heads.size, "head_bytes": heads.page_bytes // heads.kv_heads}
        return sizes | {"layer": layer, "layers": layers}

    def keys_and_values(self, token: Token, page: Value, head: Value) -> tuple[Value, Value]:
        """In a page of the token's sequence."""
        keys = (token.page_table[page * self.layers + self.layer] + head * self.head_bytes).view(U16)
        return keys, keys + self.head_size * PAGE


class _Call(TokensCall):
    k = RowsOf(F32)
    v = RowsOf(F32)


def append_step(heads: Heads, layer: int, layers: int, tokens: Place, k: Place, v: Place) -> Step:
    assert k.width == v.width == heads.kv_heads * heads.size
    settings = Paged.fill(**Paged.fields_for(heads, layer, layers))
    return Step(jit.native(append), settings, _Call.bind(tokens=tokens, k=k, v=v))


def append(b: Builder) -> None:
    call = _Call.parameter(b)
    job = Paged(call.settings)
    each_row(b, call, call.rows, job.kv_heads * job.head_size * 4, _append_row)


def _append_row(b: Builder, call: _Call, row: Value) -> None:
    job = Paged(call.settings)
    token = call.token(row)
    size = job.head_size
    within = token.position % PAGE
    halves = b.stack(U16, LARGEST_HEAD)
    largest = {lanes: b.variable(b.constant(F32[lanes], 0)) for lanes in (LANES, 1)}
    with b.loop(0, job.kv_heads) as head:
        keys, values = job.keys_and_values(token, token.position // PAGE, head)
        k = call.k[row] + head * size
        v = call.v[row] + head * size
        for i, lanes in each_vector(b, size):
            key = (k + i).load(lanes)
            value = (v + i).load(lanes)
            largest[lanes].value = largest[lanes].value.max(abs(key)).max(abs(value))
            halves[i] = b.target.to_half(key)
            values[(i // STRIP * PAGE + within) * STRIP + i % STRIP] = b.target.to_half(value)
        with b.loop(0, size) as i:
            keys[(within // STRIP * size + i) * STRIP + within % STRIP] = halves[i]
    with b.when(largest[LANES].value.fold(Value.max).max(largest[1].value) > LARGEST_HALF):
        token.overflowed = 1
