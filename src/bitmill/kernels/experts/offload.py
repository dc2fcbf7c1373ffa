"""How a mixture's step asks for experts that may not be in memory. They come in waves, as they become ready."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitmill.kernels.matmul.shared_input import InputCall
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Memory, Record
from bitmill.simd.types import BYTES, FLOATS, I32
from bitmill.simd.values import Value


class Exchange(Record):
    """`fetch(exchange)` moves one or more waiting experts to the front. It keeps those until its next call."""

    fetch = Field(BYTES)
    layer = Field()
    waiting = Field(I32.pointer)
    count = Field()  # Of those.
    is_first = Field()  # Whether none of this step's experts has come yet.
    first_place = Field(I32.pointer)  # For each expert, the rows of all the experts before it.
    x = Field(FLOATS)  # The step's input.
    x_stride = Field()
    rows = Field()
    ready = Field()  # The answer: how many have come. It stays 0 if `fetch` fails.
    has_failed = Field()  # Then the plan's output means nothing.


class Offload(NamedTuple):
    exchange: Memory
    layer: int
    displacements: NDArray[np.int64]  # For each expert that is ready, from its place in the stacks to its copy.


@contextmanager
def each_wave(
    b: Builder, call: InputCall, exchange: Exchange, layer: Value, experts: Value, count: Value, first_place: Value
) -> Iterator[tuple[Value, Value]]:
    """Loops over runs of `experts`, which it may reorder. With a null `exchange`, they are one run."""
    done = b.variable(0)
    with b.forever() as waves:
        ready = b.variable(count - done.value)
        waves.leave_if(ready.value.eq(0))
        with b.when(exchange.address.ne(0)):
            exchange.layer = layer
            exchange.waiting = experts + done.value
            exchange.count = ready.value
            exchange.is_first = done.value.eq(0).select(1, 0)
            exchange.first_place = first_place
            exchange.x = call.x[0]
            exchange.x_stride = call.x.stride
            exchange.rows = call.rows
            exchange.ready = 0
            with b.when(exchange.has_failed.eq(0)):
                exchange.fetch(exchange.address)
            ready.value = exchange.ready
            exchange.has_failed = ready.value.eq(0).select(1, 0)
            waves.leave_if(ready.value.eq(0))
        yield experts + done.value, ready.value
        done.value += ready.value
