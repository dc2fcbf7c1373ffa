"""Runs row-wise steps: as the prologue or an epilogue of another step, or in a job of their own."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

from bitmill.runtime.calls import AnyCall, Call, Strided, parallel_runs
from bitmill.runtime.step import RowStep, Step
from bitmill.simd import jit
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Memory, Record
from bitmill.simd.types import BYTES, I64
from bitmill.simd.values import Operand, Value

_PRODUCTS_PER_FLOAT = 16  # In int8, that take as long as touching one float.
Range = tuple[Value, Value]  # The first, and the one after the last.


@contextmanager
def row_function(b: Builder, call: type[AnyCall]) -> Iterator[tuple[AnyCall, Value, Range]]:
    """The frame of a `RowStep`'s function. Yields its call, each row that it is given, and the columns to compute.

    The call has only settings and operands. A step with no `by_column` ignores the columns.
    """
    own = call.parameter(b)
    first_row, stop_row, first, stop = (b.parameter(I64) for _ in range(4))
    with b.loop(first_row, stop_row) as row:
        yield own, row, (first, stop)


def alone(*steps: RowStep) -> Step:
    """Returns a step that runs these on each row in turn."""
    return Step(
        jit.native(run_prologue), prologue=steps, work_per_row=_PRODUCTS_PER_FLOAT * sum(each.cost for each in steps)
    )


def is_row_wise(step: Step) -> bool:
    return step.function == jit.native(run_prologue)


def run_prologue(b: Builder) -> None:
    call = Call.parameter(b)
    with parallel_runs(b, call, call.rows, Chain(call.prologue).cost) as (b, call, rows, _), b.loop(*rows) as row:
        Chain(call.prologue).run(b, call, (row, row + 1))


class _Link(Record):
    function = Field(BYTES)
    settings = Field(BYTES)
    first_operand = Field()
    columns = Field()


class Chain(Record):
    """Row-wise steps in order: a prologue, or an `Epilogue`."""

    links = Field(BYTES)
    count = Field()
    cost = Field()
    unit = Field()  # The columns that suit all of its steps.
    outputs = Field()

    def run(self, b: Builder, call: Call, rows: Range, columns: Range | None = None) -> None:
        own = Call.on_stack(b)
        with b.loop(0, self.count) as index:
            link = _Link(self.links, index)
            own.settings = link.settings
            own.operands = Strided(call.operands, link.first_operand).address
            wanted: tuple[Operand, Operand] = (
                (columns[0], columns[1].min(link.columns)) if columns else (0, link.columns)
            )
            link.function(own.address, *rows, *wanted)


def chains_of(step: Step) -> Memory | None:
    """Returns the step's prologue, followed by each of its epilogues."""
    if step.prologue is None and not step.epilogues:
        return None
    first_operands = accumulate((len(each.operands) for each in step.row_steps), initial=len(step.operands))

    def links(steps: Sequence[RowStep]) -> Memory:
        return _Link.fill_array(
            {
                "function": each.function,
                "settings": each.settings,
                "first_operand": next(first_operands),
                "columns": each.by_column[0].width if each.by_column else 0,
            }
            for each in steps
        )

    chains = [(step.prologue or (), 0), *((each.steps, len(each.outputs)) for each in step.epilogues)]
    return Chain.fill_array(
        {
            "links": links(steps) if steps else None,
            "count": len(steps),
            "cost": sum(each.cost for each in steps),
            "unit": math.lcm(*(each.unit for each in steps)),
            "outputs": outputs,
        }
        for steps, outputs in chains
    )
