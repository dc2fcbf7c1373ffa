"""A plan runs a list of steps in one native call, on a bounded number of rows at a time."""

import ctypes
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill import jit
from bitmill.runtime.calls import OPERANDS, Call
from bitmill.runtime.pool import get_num_threads, team
from bitmill.simd import targets
from bitmill.simd.builder import Builder
from bitmill.simd.records import CACHE_LINE, Field, FieldValue, Memory, Record, aligned_bytes
from bitmill.simd.types import BYTES, I64
from bitmill.simd.values import Value

_MOST_ROWS = 512
_SCRATCH_BUDGET = 32 << 20
_SECONDS_PER_CALL = 0.5  # Then Python gets a turn, and so a chance to see Ctrl-C.
_FEWEST_ROWS_PER_THREAD = 16


def whole_lines(nbytes: int) -> int:
    return -(-nbytes // CACHE_LINE) * CACHE_LINE


@dataclass(frozen=True)
class Step:
    """A compiled function of a `Call`, with its settings and its needs."""

    function: int
    settings: Memory | None = None
    scratch_per_row: int = 0
    fixed_scratch: int = 0
    work_per_row: int = 0


@dataclass(frozen=True)
class Argument:
    """The plan's caller's array number `index`."""

    index: int
    row_bytes: int


@dataclass(frozen=True, eq=False)
class Buffer:
    """Rows in scratch memory, which pass from one step to another."""

    row_bytes: int


Place = Argument | Buffer
Steps = list[tuple[Step, Sequence[Place]]]


class _Program(Record):
    steps = Field(BYTES)
    step_count = Field()
    rows_at_once = Field()
    buffer_bytes_per_row = Field()


class _Step(Record):
    function = Field(BYTES)
    settings = Field(BYTES)
    places = Field(BYTES)
    place_count = Field()


class _Place(Record):
    argument = Field()  # Negative for a buffer.
    bytes_per_row = Field()  # An argument's row, or the rows of all earlier buffers.


class _Request(Call):
    """A call from Python. Its operands are array objects, whose data is slow to find from there."""

    first_row = Field()


def run_program(b: Builder) -> None:
    """A plan as a step, for native callers."""
    _run_rows(b, Call.parameter(b), b.constant(I64, 0))


def _run_request(b: Builder) -> None:
    given = _Request.parameter(b)
    call = Call.on_stack(b, settings=given.settings, team=given.team, scratch=given.scratch, rows=given.rows)
    for index in range(OPERANDS):  # NumPy's ABI puts the data pointer right after the object's header.
        call.address_of("operand0")[index] = (given.operand(index) + object.__basicsize__).view(BYTES).load()
    _run_rows(b, call, given.first_row)


def _run_rows(b: Builder, outer: Call, first_row: Value) -> None:
    program = _Program(outer.settings)
    with b.loop(first_row, outer.rows, program.rows_at_once) as first:
        rows = (outer.rows - first).min(program.rows_at_once)
        scratch = outer.scratch + rows * program.buffer_bytes_per_row
        call = Call.on_stack(b, team=outer.team, scratch=scratch, rows=rows)
        with b.loop(0, program.step_count) as step_index:
            step = _Step(program.steps, step_index)
            with b.loop(0, step.place_count) as index:
                place = _Place(step.places, index)
                in_argument = outer.operand(place.argument.max(0)) + first * place.bytes_per_row
                in_buffer = outer.scratch + rows * place.bytes_per_row
                call.address_of("operand0")[index] = (place.argument < 0).select(in_buffer, in_argument)
            call.settings = step.settings
            step.function(call.address)


# Scratch memory that no call is using, as (size, address, array). There is one per concurrent call.
_spare_scratch: list[tuple[int, int, object]] = []
_pack_request = struct.Struct(f"{len(_Request.fields)}q").pack
_Entry = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
_NOTHING = np.empty(0)


class Plan:
    def __init__(self, steps: Steps) -> None:
        starts: dict[Buffer, int] = {}
        buffer_bytes = 0
        for place in (place for _, places in steps for place in places):
            if isinstance(place, Buffer) and place not in starts:
                starts[place] = buffer_bytes
                buffer_bytes += whole_lines(place.row_bytes)

        def describe(place: Place) -> dict[str, FieldValue]:
            if isinstance(place, Argument):
                return {"argument": place.index, "bytes_per_row": place.row_bytes}
            return {"argument": -1, "bytes_per_row": starts[place]}

        per_row = buffer_bytes + max(step.scratch_per_row for step, _ in steps)
        self.rows_at_once = max(1, min(_MOST_ROWS, _SCRATCH_BUDGET // max(per_row, 1)))
        records = _Step.fill_array(
            {
                "function": step.function,
                "settings": step.settings,
                "places": _Place.fill_array(map(describe, places)),
                "place_count": len(places),
            }
            for step, places in steps
        )
        self.program = _Program.fill(
            steps=records,
            step_count=len(steps),
            rows_at_once=self.rows_at_once,
            buffer_bytes_per_row=buffer_bytes,
        )
        self.scratch_per_row, self.fixed_scratch = per_row, max(step.fixed_scratch for step, _ in steps)
        seconds_per_row = max(1, sum(step.work_per_row for step, _ in steps)) / targets.current().products_per_second
        self._rows_per_thread = max(_FEWEST_ROWS_PER_THREAD, int(_SECONDS_PER_CALL / seconds_per_row))
        self._entry = _Entry(jit.native(_run_request))

    def __call__(
        self,
        rows: int,
        a: NDArray[Any] = _NOTHING,
        b: NDArray[Any] = _NOTHING,
        c: NDArray[Any] = _NOTHING,
        d: NDArray[Any] = _NOTHING,
    ) -> None:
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
        while first < rows:
            # Each call reads all the weights again, so there are no more of them than needed.
            stop = (
                rows if rows < self._rows_per_thread else min(rows, first + self._rows_per_thread * get_num_threads())
            )
            self._entry(
                _pack_request(self.program.address, team(), scratch[1], stop, id(a), id(b), id(c), id(d), first)
            )
            first = stop
        _spare_scratch.append(scratch)
