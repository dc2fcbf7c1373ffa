"""Runs a vision tower's graph on one crop, in slices short enough for other work to go between them.

A pass is some steps that take each row by itself, and so any slice of the rows. One ends where attention needs the
keys of all rows, and where rows are merged.
"""

from collections import Counter
from collections.abc import Generator, Hashable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitmill.engine.limits import MAX_BATCHED_TOKENS
from bitmill.engine.vision.patches import Patches
from bitmill.graph import operations as ops
from bitmill.graph.fusion import fuse
from bitmill.graph.operations import Operation, Rows
from bitmill.graph.recording import Graph
from bitmill.graph.steps import Frame, lower
from bitmill.graph.weights import Weights
from bitmill.kernels.attention.pages import PAGE
from bitmill.kernels.tokens import Token
from bitmill.models.rope.cos_sin_cache import CosSinCache
from bitmill.models.towers.tower import Pixels, Tower
from bitmill.quant.floats import Floats
from bitmill.runtime.places import Argument, Buffer, WholeRows, as_columns
from bitmill.runtime.plan import Plan
from bitmill.runtime.step import Step
from bitmill.simd.records import aligned_bytes
from bitmill.simd.types import I64

_KV_BITS = 16

Arrays = dict[WholeRows, NDArray[Any]]


class _Pass(NamedTuple):
    plan: Plan
    regions: list[WholeRows]  # The plan's arguments.
    patches_per_row: int


class TowerRunner:
    """A crop's features depend on nothing but its pixels. Several threads may use it."""

    def __init__(self, tower: Tower, graph: Graph, weights: Weights) -> None:
        self.tower = tower
        self.graph = graph
        self.weights = weights
        ropes = list({each.rope for each in graph.all_of(ops.ApplyRope)})
        self._cos_sin = CosSinCache(ropes)
        self._rotations: dict[Hashable, Argument] = {rope: Argument(rope.dimensions) for rope in ropes}
        self._tokens = Argument(len(Token.fields), I64)
        self._window_tokens = Argument(len(Token.fields), I64)
        self._page_bytes = max((_page_bytes(each) for each in graph.all_of(ops.Attention)), default=0)
        self._patches_per_row = _patches_per_row(graph)
        self._stream = Argument(graph.hidden_size)
        runs = [(stage, run) for stage, own in enumerate(graph.stages) for run in self._runs(own)]
        self._places = self._between_runs(runs)
        self._buffers: dict[int, list[Buffer]] = {}
        self._work = [each for stage, run in runs for each in self._work_of(stage, run)]

    def __reduce__(self) -> tuple[Any, ...]:
        return TowerRunner, (self.tower, self.graph, self.weights)

    def encode(self, pixels: Pixels) -> Generator[None, None, Floats]:
        """Returns a row for each of the crop's tokens. It yields between slices."""
        patches = Patches(self.tower, pixels)
        pages = _Pages(self._page_bytes, patches.window_lengths)
        arrays: Arrays = {self._tokens: pages.tokens([patches.count])}
        arrays[self._window_tokens] = pages.tokens(patches.window_lengths)
        arrays |= dict.fromkeys(self._rotations.values(), self._cos_sin.on_axes(patches.positions))
        for work in self._work:
            if isinstance(work, _Pass):
                yield from _run(work, arrays, patches.count // work.patches_per_row)
            else:
                arrays[self._places[work.output]] = self._in_python(work, arrays, patches)
                yield
        return patches.in_reading_order(arrays[self._places[self.graph.output]])

    def _in_python(self, operation: Operation, arrays: Arrays, patches: Patches) -> Floats:
        if isinstance(operation, ops.PositionRows):
            return self.tower.position_rows(self.weights.vectors[operation.table], patches.y, patches.x)
        if not isinstance(operation, ops.Merge):
            return patches.rows()
        rows = arrays[self._places[operation.inputs[0]]]
        blocks: Floats = rows.reshape(len(rows) // operation.count, operation.count, -1)
        return blocks.mean(1) if operation.averages else blocks.reshape(len(blocks), -1)

    def _runs(self, stage: list[Operation]) -> list[list[Operation]]:
        """Cuts a stage into operations for Python, and runs of those that have equally many rows."""

        def key(operation: Operation) -> object:
            return operation if _is_for_python(operation) else self._patches_per_row[operation.output]

        return [list(run) for _, run in groupby(stage, key)]

    def _between_runs(self, runs: list[tuple[int, list[Operation]]]) -> dict[Rows, Argument]:
        """What only the next layer reads is the residual stream, which all layers share."""
        made = {operation.output: (stage, index) for index, (stage, run) in enumerate(runs) for operation in run}
        last_read: dict[Rows, int] = {self.graph.output: len(self.graph.stages) + 1}
        for index, (stage, run) in enumerate(runs):
            last_read |= {rows: stage for each in run for rows in each.inputs if made[rows][1] != index}
        streams = set(self.graph.streams)
        return {
            rows: self._stream if rows in streams and stage == made[rows][0] + 1 else Argument(rows.columns)
            for rows, stage in last_read.items()
        }

    def _work_of(self, stage: int, run: list[Operation]) -> Iterator[Operation | _Pass]:
        if _is_for_python(run[0]):
            yield run[0]
            return
        patches_per_row = self._patches_per_row[run[0].output]
        frame = Frame(
            self.graph,
            _KV_BITS,
            tokens=self._window_tokens if stage - 1 in self.tower.window_layers else self._tokens,
            given=self._rotations,
            stream=self._stream,
            columns=dict.fromkeys(run, 0),  # A layer is done with its keys and values when the next one starts.
            column_count=1,
            buffers=self._buffers.setdefault(patches_per_row, []),
        )
        passes: list[list[Step]] = [[]]
        for operation, steps in lower(frame, run, self.weights, self._places):
            if isinstance(operation, ops.Attention):
                passes[-1] += steps[:-1]
                passes.append(steps[-1:])
            else:
                passes[-1] += steps
        fused = list(map(fuse, passes))
        regions = [dict.fromkeys(as_columns(place).region for step in each for place in step.places) for each in fused]
        uses = Counter(region for own in regions for region in own)
        for steps, own in zip(fused, regions, strict=True):
            arguments = [region for region in own if isinstance(region, Argument) or uses[region] > 1]
            yield _Pass(Plan(steps, *arguments), arguments, patches_per_row)


def _run(work: _Pass, arrays: Arrays, rows: int) -> Iterator[None]:
    for region in work.regions:
        if region not in arrays:
            arrays[region] = aligned_bytes(rows * region.row_bytes).view(np.float32).reshape(rows, -1)
    size = -(-rows // -(-rows // MAX_BATCHED_TOKENS))
    for first in range(0, rows, size):
        work.plan(min(size, rows - first), *(arrays[region][first:] for region in work.regions))
        yield


class _Pages:
    """The keys and values of one layer. A window starts on a page of its own."""

    def __init__(self, page_bytes: int, window_lengths: list[int]) -> None:
        count = sum(-(-length // PAGE) for length in window_lengths)
        self._memory = aligned_bytes(count * page_bytes)
        self._memory[:] = 0
        self._table = self._memory.ctypes.data + page_bytes * np.arange(count, dtype=np.int64)

    def tokens(self, lengths: list[int]) -> NDArray[np.int64]:
        """Returns a `Token` for each patch, where runs of these lengths attend each within itself."""
        counts = np.array(lengths, np.int64)
        pages = -(-counts // PAGE)
        fields = {
            "position": np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts),
            "page_table": self._table.ctypes.data + self._table.itemsize * (pages.cumsum() - pages).repeat(counts),
            "last_seen": (counts - 1).repeat(counts),
        }
        return np.stack([fields.get(name, np.zeros(counts.sum(), np.int64)) for name in Token.fields], axis=1)


def _page_bytes(attention: ops.Attention) -> int:
    return attention.heads.kv_heads * attention.heads.layout(_KV_BITS).nbytes


def _is_for_python(operation: Operation) -> bool:
    return isinstance(operation, ops.InputHiddenStates | ops.Merge)


def _patches_per_row(graph: Graph) -> dict[Rows, int]:
    found: dict[Rows, int] = {}
    for operation in graph.operations:
        merged = operation.count if isinstance(operation, ops.Merge) else 1
        found[operation.output] = found[operation.inputs[0]] * merged if operation.inputs else 1
    return found
