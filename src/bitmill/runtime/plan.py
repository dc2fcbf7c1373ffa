"""A plan runs a list of steps in one native call, on a bounded number of rows at a time."""

import ctypes
import struct
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from numpy.typing import NDArray

from bitmill.runtime.calls import Call, Strided
from bitmill.runtime.places import Buffer, Place, WholeRows, as_columns
from bitmill.runtime.pool import executor, get_num_threads
from bitmill.runtime.rowwise import Chain, chains_of
from bitmill.runtime.step import Step
from bitmill.simd import jit, targets
from bitmill.simd.builder import Builder
from bitmill.simd.records import CACHE_LINE, Field, FieldValue, Memory, Record, aligned_bytes
from bitmill.simd.types import BYTES, I64
from bitmill.simd.values import Value

MAX_OPERANDS = 64  # Of a step, with all that is fused into it.
MAX_ARGUMENTS = 64
STREAMING_ROWS = 4  # With so few, a step waits for memory.
MAX_ROWS = 512
_ALL_ROWS = 1 << 40
_SCRATCH_BUDGET = 32 << 20
_SECONDS_PER_CALL = 0.5  # Then the call returns, so that Python has a chance to see Ctrl-C.
_MIN_ROWS_PER_THREAD = 16
_SMALL_BYTES = 1 << 10


def whole_lines(nbytes: int) -> int:
    return -(-nbytes // CACHE_LINE) * CACHE_LINE


class _Program(Record):
    steps = Field(BYTES)
    step_count = Field()
    argument_count = Field()
    rows_at_once = Field()
    buffer_bytes_per_row = Field()


class _Step(Record):
    function = Field(BYTES)
    settings = Field(BYTES)
    places = Field(BYTES)
    place_count = Field()
    chains = Field(BYTES)
    next_lines = Field(BYTES)
    next_line_count = Field()
    prefetch_hint = Field(BYTES)
    prefetch_bytes = Field()


class _Place(Record):
    argument = Field()  # Negative for a buffer.
    earlier_bytes = Field()  # A row of all the buffers before this one.
    row_bytes = Field()
    offset = Field()  # Of its first column.


class Invocation(Record):
    """A call of a plan. The addresses of its arguments follow it."""

    program = Field(BYTES)
    executor = Field(BYTES)
    scratch = Field(BYTES)
    first_row = Field()
    stop_row = Field()

    @classmethod
    def with_room(cls, b: Builder) -> "Invocation":
        return cls(b.stack(I64, len(cls.fields) + MAX_ARGUMENTS))

    @property
    def arguments(self) -> Value:
        return (self.address + self.size()).view(BYTES)


def run_program(b: Builder) -> None:
    """Runs an `Invocation` for a native caller."""
    invocation = Invocation.parameter(b)
    _run_rows(b, invocation, invocation.arguments)


def _run_from_python(b: Builder) -> None:
    """The arguments are array objects, whose data is slow to find from Python."""
    invocation = Invocation.parameter(b)
    arguments = b.stack(BYTES, MAX_ARGUMENTS)
    with b.loop(0, _Program(invocation.program).argument_count) as index:
        # NumPy's ABI puts the data pointer right after the object's header.
        arguments[index] = (invocation.arguments[index] + object.__basicsize__).view(BYTES).load()
    _run_rows(b, invocation, arguments)


def _run_rows(b: Builder, invocation: Invocation, arguments: Value) -> None:
    program = _Program(invocation.program)
    operands = b.stack(I64, len(Strided.fields) * MAX_OPERANDS)
    all_rows = invocation.stop_row - invocation.first_row
    rows_at_once = all_rows.ceil_div(all_rows.ceil_div(program.rows_at_once).max(1)).max(1)  # In equal parts.
    with b.loop(invocation.first_row, invocation.stop_row, rows_at_once) as first:
        rows = (invocation.stop_row - first).min(rows_at_once)
        scratch = invocation.scratch + rows * program.buffer_bytes_per_row
        call = Call.on_stack(b, executor=invocation.executor, scratch=scratch, rows=rows, operands=operands)
        with b.loop(0, program.step_count) as step_index:
            step = _Step(program.steps, step_index)
            _Step(step.address, 2).address.prefetch()
            with b.loop(0, step.place_count) as index:
                place = _Place(step.places, index)
                in_argument = arguments[place.argument.max(0)] + first * place.row_bytes
                in_buffer = invocation.scratch + rows * place.earlier_bytes
                operand = Strided(operands, index)
                operand.first = (place.argument < 0).select(in_buffer, in_argument) + place.offset
                operand.row_bytes = place.row_bytes
            call.settings = step.settings
            call.prologue = step.chains
            call.epilogues = Chain(step.chains, 1).address
            call.prefetch_hint = step.prefetch_hint
            call.prefetch_bytes = (rows <= STREAMING_ROWS).select(step.prefetch_bytes, 0)
            call.next_lines = step.next_lines
            call.next_line_count = (rows <= STREAMING_ROWS).select(step.next_line_count, 0)
            step.function(call.address)


def _lines_ahead(records: list[list[Memory | None]]) -> list[Memory]:
    """Returns, for each step, the cache lines of the next one's small records, and of that one's own such list."""
    lines = [Memory.of_addresses([])]
    for own in reversed(records[1:]):
        arrays = [array for record in (lines[-1], *own) if record for array in record.reachable()]
        extents = {array.ctypes.data: array.nbytes for array in arrays if array.nbytes <= _SMALL_BYTES}
        starts = [at for start, size in extents.items() for at in range(start, start + size, CACHE_LINE)]
        lines.append(Memory.of_addresses(starts))
    return lines[::-1]


def _prefetch_hint(steps: Sequence[Step]) -> list[tuple[int, int]]:
    """Returns, for each step, what the next one that streams weights will stream."""
    backwards = accumulate(reversed(steps[1:]), lambda later, step: step.streamed or later, initial=(0, 0))
    return list(backwards)[::-1]


# Scratch memory that no call is using, as (size, address, array). There is one per concurrent call.
_spare_scratch: list[tuple[int, int, object]] = []


def free_spare_scratch() -> None:
    _spare_scratch.clear()


_Entry = ctypes.CFUNCTYPE(None, ctypes.c_char_p)


class Plan:
    def __init__(
        self, steps: Sequence[Step], *arguments: WholeRows, uncut: bool = False, scratch_budget: int = 0
    ) -> None:
        """A plan is called with an array for each of `arguments`. Any other `Buffer` is scratch memory.

        Each step gets as many rows at once as fit in the scratch budget, which is 32 MB at least.
        If `uncut`, it gets all.
        """
        places = [step.places for step in steps]
        assert len(arguments) <= MAX_ARGUMENTS and all(len(each) <= MAX_OPERANDS for each in places)
        starts: dict[WholeRows, int] = {}
        buffer_bytes = 0
        for region in (as_columns(place).region for own in places for place in own):
            if isinstance(region, Buffer) and region not in starts and region not in arguments:
                starts[region] = buffer_bytes
                buffer_bytes += whole_lines(region.row_bytes)

        def describe(place: Place) -> dict[str, FieldValue]:
            region = as_columns(place).region
            return {
                "argument": -1 if region in starts else arguments.index(region),
                "earlier_bytes": starts.get(region, 0),
                "row_bytes": region.row_bytes,
                "offset": as_columns(place).first * place.element.nbytes,
            }

        self.scratch_per_row = buffer_bytes + max(step.scratch_per_row for step in steps)
        self.fixed_scratch = max(step.fixed_scratch for step in steps)
        self.rows_at_once = max(1, min(MAX_ROWS, max(scratch_budget, _SCRATCH_BUDGET) // max(self.scratch_per_row, 1)))
        if uncut:
            self.rows_at_once = _ALL_ROWS
        described = [_Place.fill_array(map(describe, own)) for own in places]
        chains = list(map(chains_of, steps))
        lines = _lines_ahead([[described[index], chains[index], step.settings] for index, step in enumerate(steps)])
        hints = _prefetch_hint(steps)
        records = _Step.fill_array(
            {
                "function": step.function,
                "settings": step.settings,
                "places": described[index],
                "place_count": len(places[index]),
                "chains": chains[index],
                "next_lines": lines[index],
                "next_line_count": len(lines[index].is_pointer),
                "prefetch_hint": hints[index][0],
                "prefetch_bytes": hints[index][1],
            }
            for index, step in enumerate(steps)
        )
        self.program = _Program.fill(
            steps=records,
            step_count=len(steps),
            argument_count=len(arguments),
            rows_at_once=self.rows_at_once,
            buffer_bytes_per_row=buffer_bytes,
        )
        seconds_per_row = max(1, sum(step.work_per_row for step in steps)) / targets.current().products_per_second
        self._rows_per_thread = max(_MIN_ROWS_PER_THREAD, int(_SECONDS_PER_CALL / seconds_per_row))
        if uncut:
            self._rows_per_thread = _ALL_ROWS
        self._invocation = struct.Struct(f"{len(Invocation.fields) + len(arguments)}q")
        self._entry = _Entry(jit.native(_run_from_python))

    def __call__(self, rows: int, *arrays: NDArray[Any]) -> None:
        """The arrays must be contiguous, and hold `rows` rows of the sizes that the plan was made for."""
        needed = self.fixed_scratch + self.scratch_per_row * (rows if rows < self.rows_at_once else self.rows_at_once)
        try:
            scratch = _spare_scratch.pop()
        except IndexError:
            scratch = (-1, 0, None)
        if scratch[0] < needed:
            memory = aligned_bytes(needed)
            scratch = (needed, memory.ctypes.data, memory)
        first = 0
        # Each call reads all the weights again, so they are as few as they may be, and of one size.
        calls = 1 if rows < self._rows_per_thread else -(-rows // (self._rows_per_thread * get_num_threads()))
        while first < rows:
            stop = first + -(-(rows - first) // calls)
            calls -= 1
            self._entry(
                self._invocation.pack(self.program.address, executor(rows), scratch[1], first, stop, *map(id, arrays))
            )
            first = stop
        _spare_scratch.append(scratch)
