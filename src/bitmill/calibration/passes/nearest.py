"""Rounds a model to a stock format's grids without calibration."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from bitmill.base import checks
from bitmill.calibration.float_model.matrices import Key
from bitmill.calibration.grids.hessian import uniform
from bitmill.calibration.grids.rounding import Grid
from bitmill.calibration.grids.stock import StockGrid
from bitmill.checkpoints.checkpoint import Checkpoint
from bitmill.graph.tensors import LazyTensors
from bitmill.quant.blockwise import Blockwise
from bitmill.quant.floats import Floats
from bitmill.quant.quantized import Quantized


def on_grids(source: Checkpoint, grids: Mapping[Key, Grid]) -> Checkpoint:
    """Each tensor is rounded when it is read."""

    def read(name: str, grid: Grid) -> Quantized:
        assert isinstance(grid, StockGrid)
        return on_grid(checks.finite_float32(name, source.tensors[name]()), grid)

    rounded: LazyTensors = {key.name: partial(read, key.name, grid) for key, grid in grids.items()}
    return replace(source, tensors=source.tensors | rounded, is_quantized=True)


def on_grid(floats: Floats, grid: StockGrid) -> Quantized:
    # No error is fed on, so each period of a row can be a row of its own.
    short = grid.round(floats.reshape(-1, grid.period), uniform(grid.period)).codes
    rows = (*floats.shape[:-1], -1)

    def whole(parameters: tuple[Blockwise, ...]) -> tuple[Blockwise, ...]:
        return tuple(replace(each, values=each.values.reshape(rows)) for each in parameters)

    stream = np.reshape(short.stream, rows)
    return Quantized(floats.shape, short.coding, stream, whole(short.scales), short.zero, whole(short.offsets))
