"""What a step of a plan is given, and how it spreads its work over threads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.types import BYTES, I64, U8
from bitmill.simd.values import Operand, Value

OPERANDS = 4

# Handing work to another thread costs about as much as touching this many floats.
_SMALLEST_SHARE = 8192


class Team(Record):
    """Threads that run tasks: bitmill's own pool, or a host's."""

    # parallel_for(context, task, count, 0, data) runs task(data, i) for each i below count.
    parallel_for = Field(BYTES)
    context = Field(BYTES)
    threads = Field()


class Call(Record):
    """The one argument of a step."""

    settings = Field(BYTES)  # The step's own record, which no call changes.
    team = Field(BYTES)
    scratch = Field(BYTES)
    rows = Field()
    operand0, operand1, operand2, operand3 = (Field(BYTES) for _ in range(OPERANDS))

    @property
    def threads(self) -> Value:
        return Team(self.team).threads

    def operand(self, index: Operand) -> Value:
        return self.address_of("operand0")[index]


Task = tuple[Builder, Call, Value, list[Value]]


@contextmanager
def parallel(b: Builder, call: Call, count: Value, *shared: Value) -> Iterator[Task]:
    """The body becomes a task, run for each index below `count`, in any order and on any thread.

    It is a function of its own, so it gets its own builder, call, index and copies of `shared`.
    """
    captured = (call.address, *shared)
    closure = b.stack(I64, len(captured))
    for slot, value in enumerate(captured):
        (closure + slot).view(value.type).store(value)

    inner, task = b.function()
    given, index = inner.parameter(I64.pointer), inner.parameter(I64)
    address, *copies = ((given + slot).view(value.type).load() for slot, value in enumerate(captured))
    yield inner, Call(address), index, copies

    team = Team(call.team)
    alone = (count <= 1) | team.threads.eq(1)
    with b.when(alone), b.loop(0, count) as index:
        task(closure.view(U8), index)
    with b.when(~alone):
        team.parallel_for(team.context, task, count, 0, closure)


def share(total: Value, index: Value, parts: Value) -> tuple[Value, Value]:
    """Where part `index` of `total` things starts and stops."""
    return total * index // parts, total * (index + 1) // parts


def tapering_share(total: Value, index: Value, parts: Value) -> tuple[Value, Value]:
    """As `share`, with each part smaller than the last. Threads of unequal speed then finish together."""
    start, stop = (total - total * left * left // (parts * parts) for left in (parts - index, parts - index - 1))
    return start, stop


@contextmanager
def parallel_rows(b: Builder, call: Call, rows: Value, floats_per_row: Operand, *shared: Value) -> Iterator[Task]:
    """As `parallel`, for each of `rows`, on only as many threads as the work is worth."""
    parts = (rows * floats_per_row // _SMALLEST_SHARE).min(call.threads * 4).min(rows).max(1)
    with parallel(b, call, parts, rows, parts, *shared) as (b, call, index, (rows, parts, *copies)):
        with b.loop(*share(rows, index, parts)) as row:
            yield b, call, row, copies


def each_row(
    b: Builder, call: Call, rows: Value, floats_per_row: Operand, body: Callable[[Builder, Call, Value], None]
) -> None:
    with parallel_rows(b, call, rows, floats_per_row) as (b, call, row, _):
        body(b, call, row)
