"""A plan runs a list of steps in one native call, on a bounded number of rows at a time."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from bitmill import jit
from bitmill.runtime import pool
from bitmill.runtime.calls import OPERANDS, Call
from bitmill.simd.builder import Builder
from bitmill.simd.records import CACHE_LINE, Field, FieldValue, Memory, Record, aligned_bytes
from bitmill.simd.types import BYTES

_MOST_ROWS = 512
_SCRATCH_BUDGET = 32 << 20
# Python gets a turn, and so a chance to see Ctrl-C, after about this many multiplications.
_WORK_PER_CALL = 1 << 32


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


def _run(b: Builder) -> None:
    """A plan is itself a step."""
    outer = Call.parameter(b)
    program = _Program(outer.settings)
    with b.loop(0, outer.rows, program.rows_at_once) as first:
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


class _Scratch(threading.local):
    """Each calling thread's scratch memory. It is lent out, so a signal handler's call gets its own."""

    spare: tuple[int, int, object] | None = None


_scratch = _Scratch()
_pack_call = struct.Struct(f"{len(Call.fields)}q").pack
_NO_OPERANDS = (0,) * OPERANDS
_Entry = ctypes.CFUNCTYPE(None, ctypes.c_char_p)


def new_scratch(nbytes: int) -> NDArray[Any]:
    return aligned_bytes(nbytes)


def address_of(array: NDArray[Any]) -> int:
    try:  # Three times as fast as `array.ctypes`, but only for writable arrays of NumPy's own types.
        return ctypes.addressof(ctypes.c_char.from_buffer(array))
    except (TypeError, ValueError):
        return array.ctypes.data


class Plan:
    def __init__(self, steps: Steps) -> None:
        starts: dict[Buffer, int] = {}
        buffer_bytes = 0
        self._row_bytes = [0] * OPERANDS
        for place in (place for _, places in steps for place in places):
            if isinstance(place, Argument):
                self._row_bytes[place.index] = place.row_bytes
            elif place not in starts:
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
            steps=records, step_count=len(steps), rows_at_once=self.rows_at_once, buffer_bytes_per_row=buffer_bytes
        )
        self.function = jit.native(_run)
        self.scratch_per_row, self.fixed_scratch = per_row, max(step.fixed_scratch for step, _ in steps)
        self._rows_per_call = max(16, _WORK_PER_CALL // max(1, sum(step.work_per_row for step, _ in steps)))
        self._entry = _Entry(self.function)

    def __call__(self, rows: int, *arrays: NDArray[Any]) -> None:
        """The arrays must be contiguous, and hold `rows` rows of the sizes that the plan was made for."""
        addresses = [*map(address_of, arrays), *_NO_OPERANDS[len(arrays) :]]
        needed = self.fixed_scratch + self.scratch_per_row * min(rows, self.rows_at_once)
        lent, _scratch.spare = _scratch.spare, None
        if lent is None or lent[0] < needed:
            memory = new_scratch(needed)
            lent = (needed, memory.ctypes.data, memory)
        while rows > self._rows_per_call:
            self._entry(_pack_call(self.program.address, pool.team(), lent[1], self._rows_per_call, *addresses))
            addresses = [at + self._rows_per_call * size for at, size in zip(addresses, self._row_bytes, strict=True)]
            rows -= self._rows_per_call
        self._entry(_pack_call(self.program.address, pool.team(), lent[1], rows, *addresses))
        _scratch.spare = lent
