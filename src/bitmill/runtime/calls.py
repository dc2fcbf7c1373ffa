"""What a step of a plan is given, and how it spreads its work over threads."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import ClassVar, TypeVar

from bitmill.runtime.places import Place
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.types import BYTES, I64, U8, Type
from bitmill.simd.values import Operand, Value

# Handing work to another thread costs about as much as touching this many floats.
_SMALLEST_SHARE = 8192
_TAPERED_BYTES = 128 << 10  # For each thread. With less, starting more streams costs what tapering gains.
TAPER = (12, 3, 1)


class Executor(Record):
    """Threads that run tasks: bitmill's own pool, or a host's."""

    # parallel_for(context, task, count, 0, data) runs task(data, i) for each i below count.
    parallel_for = Field(BYTES)
    context = Field(BYTES)
    threads = Field()
    # Its threads may form equal groups, one on each NUMA node. Each group starts on its own run of a job's tasks.
    further_nodes = Field()
    prefetch_hint = Field(BYTES)  # Where it takes a `PrefetchHint` for its next job, or null.


class PrefetchHint(Record):
    """What a thread may prefetch while it waits. Thread i will start on `share` bytes, from `first + i * share` on."""

    first = Field(BYTES)
    share = Field()


class Strided(Record):
    first = Field(BYTES)
    row_bytes = Field()


class RowsOperand:
    """An operand, in generated code. `rows[i]` points to the elements of row i."""

    def __init__(self, strided: Strided, element: Type) -> None:
        self._strided = strided
        self._element = element

    def __getitem__(self, row: Operand) -> Value:
        return (self._strided.first + self._strided.row_bytes * row).view(self._element)

    @property
    def stride(self) -> Value:
        """The distance between rows, in elements."""
        return self._strided.row_bytes // self._element.nbytes


class RowsOf:
    """Declares an operand of a `Call`."""

    def __init__(self, element: Type) -> None:
        self.element = element

    def __set_name__(self, owner: type[Call], name: str) -> None:
        self._index = len(owner.declared)
        owner.declared = {**owner.declared, name: self}

    def __get__(self, call: AnyCall, owner: type[Call]) -> RowsOperand:
        return RowsOperand(Strided(call.operands, self._index), self.element)


class Call(Record):
    """The one argument of a step. Each kind of step has a subclass that names its operands with `RowsOf`."""

    declared: ClassVar[dict[str, RowsOf]] = {}

    settings = Field(BYTES)  # The step's own record, which no call changes.
    executor = Field(BYTES)
    scratch = Field(BYTES)
    rows = Field()
    operands = Field(BYTES)  # An array of `Strided`.
    prologue = Field(BYTES)  # A `rowwise.Chain`,
    epilogues = Field(BYTES)  # and an array of them.
    prefetch_hint = Field(BYTES)  # The weights that a later step will stream,
    prefetch_bytes = Field()  # and their size, or 0.
    next_lines = Field(BYTES.pointer)  # The cache lines of the next step's records.
    next_line_count = Field()

    @property
    def threads(self) -> Value:
        return Executor(self.executor).threads

    @property
    def nodes(self) -> Value:
        return Executor(self.executor).further_nodes + 1

    @classmethod
    def bind(cls, **places: Place) -> list[Place]:
        """A place of the right type for each operand, in the order in which the step will look for them."""
        given = {name: place.element for name, place in places.items()}
        if given != (declared := {name: operand.element for name, operand in cls.declared.items()}):
            raise TypeError(f"{cls.__qualname__} takes {declared}, not {given}.")
        return [places[name] for name in declared]


AnyCall = TypeVar("AnyCall", bound=Call)
Task = tuple[Builder, AnyCall, Value, list[Value]]


@contextmanager
def parallel(b: Builder, call: AnyCall, count: Value, *shared: Value, is_last: bool = False) -> Iterator[Task[AnyCall]]:
    """The body becomes a task, run for each index below `count`, in any order and on any thread.

    It is a function of its own, so it gets its own builder, call, index and copies of `shared`.
    After a step's last long job, waiting threads prefetch the upcoming weights.
    """
    captured = (call.address, *shared)
    closure = b.stack(I64, len(captured))
    for slot, value in enumerate(captured):
        (closure + slot).view(value.type).store(value)

    inner, task = b.function()
    given = inner.parameter(I64.pointer)
    index = inner.parameter(I64)
    address, *copies = ((given + slot).view(value.type).load() for slot, value in enumerate(captured))
    own = type(call)(address)
    if is_last:
        _prefetch_next_records(inner, own, index)
    yield inner, own, index, copies

    executor = Executor(call.executor)
    alone = (count <= 1) | executor.threads.eq(1)
    with b.when(alone), b.loop(0, count) as index:
        task(closure.view(U8), index)
    with b.when(~alone):
        with b.when(executor.prefetch_hint.ne(0)):
            prefetch_hint = PrefetchHint(executor.prefetch_hint)
            prefetch_hint.first = call.prefetch_hint
            nbytes = call.prefetch_bytes
            first_round = tapers(nbytes, executor.threads).select(nbytes * TAPER[0] // sum(TAPER), nbytes)
            prefetch_hint.share = (
                executor.further_nodes.eq(0).select(first_round // executor.threads, 0) if is_last else 0
            )
        executor.parallel_for(executor.context, task, count, 0, closure)


def _prefetch_next_records(b: Builder, call: Call, task: Value) -> None:
    """Weights flush records out of the caches. Each thread would then miss them one after another."""
    with b.when(task < call.threads), b.loop(0, call.next_line_count) as index:
        call.next_lines[index].prefetch(level=2)


def share(total: Value, index: Value, parts: Value) -> tuple[Value, Value]:
    """Returns where part `index` of `total` things starts and stops."""
    return total * index // parts, total * (index + 1) // parts


def tapers(nbytes: Value, threads: Value) -> Value:
    """Whether so many bytes, read once, are worth `tapering_share`."""
    return (threads > 1) & (nbytes >= threads * _TAPERED_BYTES)


def tapering_share(total: Value, index: Value, threads: Value) -> tuple[Value, Value]:
    """Shares as `share` does, in `TAPER` rounds of a task for each thread.

    Threads of unequal speed then finish together.
    """

    def start(task: Value) -> Value:
        rounds = ((task - threads * round_index).max(0).min(threads) * part for round_index, part in enumerate(TAPER))
        return total * reduce(Value.__add__, rounds) // (threads * sum(TAPER))

    return start(index), start(index + 1)


@contextmanager
def parallel_runs(
    b: Builder, call: AnyCall, rows: Value, floats_per_row: Operand, *shared: Value, is_last: bool = False
) -> Iterator[tuple[Builder, AnyCall, tuple[Value, Value], list[Value]]]:
    """Runs its body as `parallel` does, for runs of `rows`, on only as many threads as the work is worth."""
    parts = (rows * floats_per_row // _SMALLEST_SHARE).min(call.threads * 4).min(rows).max(1)
    with parallel(b, call, parts, rows, parts, *shared, is_last=is_last) as (b, call, index, (rows, parts, *copies)):
        yield b, call, share(rows, index, parts), copies


@contextmanager
def parallel_rows(
    b: Builder, call: AnyCall, rows: Value, floats_per_row: Operand, *shared: Value, is_last: bool = False
) -> Iterator[Task[AnyCall]]:
    """Runs its body for each row of `parallel_runs`."""
    with parallel_runs(b, call, rows, floats_per_row, *shared, is_last=is_last) as (b, call, run, copies):
        with b.loop(*run) as row:
            yield b, call, row, copies


def each_row(
    b: Builder, call: AnyCall, rows: Value, floats_per_row: Operand, body: Callable[[Builder, AnyCall, Value], None]
) -> None:
    with parallel_rows(b, call, rows, floats_per_row) as (b, call, row, _):
        body(b, call, row)
