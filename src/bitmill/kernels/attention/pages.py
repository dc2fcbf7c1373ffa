"""The layout of the KV cache, and the step that appends to it.

A page holds 64 positions of one layer. A key or a value is integers of 16 or 8 bits, times one float scale.
For each KV head a page has

    scales:  [keys or values][position]
    keys:    [strip of positions][pair of dimensions][position][2]     a lane is a position
    values:  [strip of dimensions][pair of positions][dimension][2]    a lane is a dimension

A strip is 64, or 32 if that pads the head less. Attention multiplies whole lines, and sums nothing across lanes.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce

from bitmill.kernels.tokens import Token, TokensCall
from bitmill.kernels.vectors import LANES
from bitmill.runtime.calls import RowsOf
from bitmill.runtime.places import Place
from bitmill.runtime.rowwise import alone, row_function
from bitmill.runtime.step import RowStep, Step
from bitmill.simd import jit, numerics
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.types import F32, I32, Type
from bitmill.simd.values import Value

PAGE = 64
LARGEST_HEAD = 512
KV_BITS = (16, 8)
# The product of two vectors this long fits 32 bits, and so does every part of it.
_LONGEST = 46000
SMALLEST_UNIT = 2.0**-100


@dataclass(frozen=True)
class Heads:
    queries: int
    kv_heads: int
    size: int
    other_value_size: int | None = None

    @property
    def value_size(self) -> int:
        return self.other_value_size or self.size

    def layout(self, bits: int) -> "PageLayout":
        return PageLayout(self.size, self.value_size, bits)


@dataclass(frozen=True)
class PageLayout:
    """One KV head's part of a page."""

    key_size: int
    value_size: int
    bits: int

    @property
    def element(self) -> Type:
        return Type("signed", self.bits)

    @property
    def padded_key(self) -> int:
        return _padded_size(self.key_size)

    @property
    def padded_value(self) -> int:
        return _padded_size(self.value_size)

    @property
    def strip(self) -> int:
        return math.gcd(self.padded_value, PAGE)

    @property
    def nbytes(self) -> int:
        return PAGE * (2 * F32.nbytes + (self.padded_key + self.padded_value) * self.element.nbytes)


def _padded_size(size: int) -> int:
    return -(-size // 32) * 32


class HeadPage:
    def __init__(self, layout: PageLayout, address: Value) -> None:
        self.key_scales = address.view(F32)
        self.value_scales = self.key_scales + PAGE
        self.keys = (self.value_scales + PAGE).view(layout.element)
        self.values = self.keys + PAGE * layout.padded_key


class Paged(Record):
    """The place of one layer's keys and values in a page."""

    kv_heads = Field()
    layer = Field()  # Its column of the page tables.
    layers = Field()

    def page(self, token: Token, page: Value) -> Value:
        """Returns the address of a page of the token's sequence."""
        return token.page_table[page * self.layers + self.layer]

    def head_page(self, layout: PageLayout, token: Token, page: Value, head: Value) -> HeadPage:
        return HeadPage(layout, self.page(token, page) + head * layout.nbytes)


def to_integers(b: Builder, size: int, floats: Value, element: Type, out: Value) -> Value:
    """Rounds one head, padded with zeros, and returns its scale. That is NaN if the head is not finite."""
    parts = [_padded(b, floats + first, size - first) for first in range(0, _padded_size(size), LANES)]
    magnitudes = reduce(Value.max, (abs(part).view(I32) for part in parts)).view(F32)
    largest = numerics.largest_magnitude(magnitudes).max(SMALLEST_UNIT)
    parts = [part * (1 / largest) for part in parts]
    length = reduce(Value.__add__, (part * part for part in parts)).sum().max(1).sqrt()
    top = (_LONGEST / length).min(2 ** (element.bits - 1) - 1)
    for index, part in enumerate(parts):
        out[index * LANES] = numerics.nearest(part, times=top).to(element)
    return largest / top


def _padded(b: Builder, floats: Value, count: int) -> Value:
    if count <= 0:
        return b.constant(F32[LANES], 0)
    present = floats.load(min(count, LANES))
    return present.shuffle((min(lane, count) for lane in range(LANES)), present.like(0))


class _Call(TokensCall):
    x = RowsOf(F32)


def append_step(heads: Heads, bits: int, layer: int, layers: int, tokens: Place, k: Place, v: Place) -> Step:
    assert (k.width, v.width) == (heads.kv_heads * heads.size, heads.kv_heads * heads.value_size)
    settings = Paged.fill(kv_heads=heads.kv_heads, layer=layer, layers=layers)

    def append(kernel: Callable[[Builder, PageLayout], None], x: Place) -> RowStep:
        function = jit.native(kernel, heads.layout(bits))
        operands = _Call.bind(tokens=tokens, x=x)
        return RowStep(function, settings, operands, [], x.width * 4, [x], x.width // heads.kv_heads)

    return alone(append(append_keys, k), append(append_values, v))


def append_keys(b: Builder, layout: PageLayout) -> None:
    strip = layout.strip
    with _each_head(b, layout, layout.key_size) as (floats, page, within):
        key = b.stack(layout.element, layout.padded_key)
        keys = page.keys + (within // strip * strip * layout.padded_key + within % strip * 2)
        with b.loop(0, layout.padded_key, 2) as pair:  # Each has a line of its own, and stores miss one at a time.
            (keys + pair * strip).prefetch()
        page.key_scales[within] = to_integers(b, layout.key_size, floats, layout.element, key)
        with b.loop(0, layout.padded_key, 32) as first:
            for i in range(0, 32, 2):
                (keys + first * strip)[i * strip] = (key + first + i).load(2)


def append_values(b: Builder, layout: PageLayout) -> None:
    strip = layout.strip
    with _each_head(b, layout, layout.value_size) as (floats, page, within):
        value = b.stack(layout.element, layout.padded_value)
        values = page.values + (within // 2 * 2 * strip + within % 2)
        page.value_scales[within] = to_integers(b, layout.value_size, floats, layout.element, value)
        with b.loop(0, layout.padded_value, strip) as first:
            for i in range(strip):
                (values + first * PAGE)[2 * i] = (value + first)[i]


@contextmanager
def _each_head(b: Builder, layout: PageLayout, size: int) -> Iterator[tuple[Value, HeadPage, Value]]:
    """Yields a head's floats, its part of its token's page, and the token's position there."""
    with row_function(b, _Call) as (call, row, columns), b.loop(*columns, size) as first:
        token = call.token(row)
        page = Paged(call.settings).head_page(layout, token, token.position // PAGE, first // size)
        yield call.x[row] + first, page, token.position % PAGE
