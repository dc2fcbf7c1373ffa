"""What a plan is made of: steps, and the row-wise steps that are fused into them."""

from collections.abc import Sequence
from dataclasses import dataclass

from bitmill.runtime.places import Place
from bitmill.simd.records import Memory


@dataclass(frozen=True)
class RowStep:
    """Work in which no row depends on another. Any thread may do some of it, within a task of another step."""

    function: int  # See `rowwise.row_function`.
    settings: Memory | None
    operands: Sequence[Place]  # From `Call.bind`.
    outputs: Sequence[Place]  # The operands that it writes.
    cost: int  # Of a row, in floats touched.
    # The operands that share its columns. Runs of `unit` columns do not depend on each other. With none, rows go whole.
    by_column: Sequence[Place] = ()
    unit: int = 1


@dataclass(frozen=True)
class Epilogue:
    """What a task does with some columns of a step's output, as soon as it has computed them."""

    outputs: Sequence[Place]  # One, or several that are as wide. A task then computes the same columns of each.
    steps: Sequence[RowStep] = ()


@dataclass(frozen=True)
class Step:
    """A compiled function of a `Call`, with its settings, its operands and its needs."""

    function: int
    settings: Memory | None = None
    operands: Sequence[Place] = ()  # From `Call.bind`.
    scratch_per_row: int = 0
    fixed_scratch: int = 0
    work_per_row: int = 0  # In int8 products, or what takes as long.
    streamed: tuple[int, int] | None = None  # The address and size of weights that it is sure to read. Only a hint.
    prologue: Sequence[RowStep] | None = None  # What it runs on each row first. None if it cannot.
    epilogues: Sequence[Epilogue] = ()  # For all the parts of its output in turn, if it can run any.

    @property
    def row_steps(self) -> list[RowStep]:
        return [*(self.prologue or ()), *(each for epilogue in self.epilogues for each in epilogue.steps)]

    @property
    def places(self) -> list[Place]:
        """Its own operands, and then those of its row-wise steps."""
        return [*self.operands, *(place for step in self.row_steps for place in step.operands)]
