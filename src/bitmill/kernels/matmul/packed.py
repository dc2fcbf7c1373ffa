"""Matrices in a kernel's layout: their arrays, and the records that point the kernel to them."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill.kernels.matmul import (
    arena,
    dot,
    floating,
    hadamard,
    lut,
    packer,
    race,
    trellis_panels,
    trellis_tables,
    two_level,
)
from bitmill.kernels.matmul.layout import LARGEST_GROUP, TILE, Layout, lines
from bitmill.kernels.matmul.records import MatrixRecord, ParameterArray
from bitmill.quant import bitstream
from bitmill.quant.blockwise import Blockwise, block_count
from bitmill.quant.coding import TERNARY
from bitmill.quant.floats import Floats
from bitmill.quant.hadamard import Hadamard
from bitmill.quant.quantized import Quantized
from bitmill.runtime.plan import Plan, whole_lines
from bitmill.runtime.step import Step
from bitmill.simd import jit
from bitmill.simd.records import CACHE_LINE, Memory
from bitmill.simd.target import Target

KERNELS = {"lut": lut, "dot": dot, "float": floating}


def module_of(layout: Layout) -> ModuleType:
    """Returns the module that has a layout's `pack_x`, `packed_x_bytes` and `multiply`."""
    return two_level if layout.is_two_level else KERNELS[layout.kernel]


@dataclass(frozen=True, eq=False)
class Packed:
    """One matrix, or a stack of experts. It does not depend on the target, so it can be pickled."""

    layout: Layout
    outputs: int
    inputs: int
    padded_inputs: int
    zero: float
    codes: NDArray[np.uint8]  # [matrix][tile][bytes]. There may be gaps between matrices.
    block_parameters: tuple[NDArray[np.uint8], ...]  # Likewise.
    bias: Floats | None
    output_scales: Floats | None  # Two-level scales' powers of two, [matrix][padded output].
    order: NDArray[np.int32] | None
    hadamard: Hadamard | None

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def nbytes(self) -> int:
        """The size of the codes, the block parameters, the bias and the order."""
        return sum(
            array.nbytes for array in (self.codes, *self.block_parameters, self.bias, self.order) if array is not None
        )

    @property
    def work_per_row(self) -> int:
        """One matrix's products. One in floats takes about as long as four in int8."""
        return (self.outputs + TILE) * (self.inputs + TILE) * (4 if self.layout.kernel == "float" else 1)

    @property
    def packed_x_bytes(self) -> int:
        """A packed row takes an odd number of cache lines, so that rows do not evict each other."""
        group = self.layout.group
        nbytes = self.padded_inputs // group * module_of(self.layout).packed_x_bytes(group)
        return whole_lines(nbytes) | CACHE_LINE

    def matrix(self, index: int) -> Packed:
        """Returns one of a stack's matrices, in the same memory."""
        own = np.s_[index : index + 1]
        return replace(
            self,
            codes=self.codes[own],
            block_parameters=tuple(each[own] for each in self.block_parameters),
            bias=None if self.bias is None else self.bias[own],
            output_scales=None if self.output_scales is None else self.output_scales[own],
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickled arrays may start anywhere. Those of the model cache stay where they are mapped."""
        codes, *parameters = (
            arena.copy(array) if array.ctypes.data % CACHE_LINE else array
            for array in (state["codes"], *state["block_parameters"])
        )
        self.__dict__.update(state, codes=codes, block_parameters=tuple(parameters))

    def matrices(self, packed_x_offset: int = 0) -> Memory:
        """Returns each one's `MatrixRecord`, with kernels compiled for the current target."""
        _, tiles, tile_bytes = self.codes.shape
        parameters = (
            {"values": array, "matrix_bytes": array.strides[0], "tile_bytes": array.shape[2]}
            for array in self.block_parameters
        )
        return MatrixRecord.fill_series(
            "index",
            range(len(self)),
            matrix_bytes=self.codes.strides[0],
            outputs=self.outputs,
            inputs=self.inputs,
            padded_inputs=self.padded_inputs,
            tiles=tiles,
            tile_bytes=tile_bytes,
            codes=self.codes,
            block_parameters=ParameterArray.fill_array(parameters),
            bias=self.bias,
            output_scales=self.output_scales,
            order=self.order,
            zero=self.zero,
            top=self.layout.coding.top,
            **self._packing_of_x(),
            packed_x_offset=packed_x_offset,
            packed_span_bytes=self.packed_span_bytes,
            multiply=_multiply(self.layout),
        )

    @property
    def packed_span_bytes(self) -> int:
        """See `MatrixRecord`."""
        layout = self.layout
        if self.order is not None or self.hadamard or layout.coding.trellis:
            return 0
        return int(LARGEST_GROUP // layout.group * module_of(layout).packed_x_bytes(layout.group))

    def _packing_of_x(self) -> dict[str, Any]:
        layout = self.layout
        kernel = module_of(layout)
        plain = jit.native(trellis_tables.pack_x if layout.coding.trellis else kernel.pack_x, layout)
        if not self.hadamard:
            return {"pack_x": plain, "signs": None, "pack_hadamard_x": None}
        run = self.inputs if layout.coding.trellis else max(self.hadamard.block, layout.span)  # Its patterns overlap.
        nbytes = run // layout.group * kernel.packed_x_bytes(layout.group)
        with_hadamard = jit.native(hadamard.pack_x, self.hadamard.block, run, nbytes)
        return {"pack_x": with_hadamard, "signs": self.hadamard.signs, "pack_hadamard_x": plain}


def _multiply(layout: Layout) -> int:
    target = jit.current_target()
    if target.has_matrix_unit and layout.kernel == "dot" and not layout.has_short_sums:
        return race.faster_multiply(layout, target)
    return jit.native((trellis_panels if layout.coding.trellis else module_of(layout)).multiply, layout)


def pack(weights: Quantized, bias: Floats | None, kernel: str) -> Packed:
    """Packs weights for a kernel. The result shares no memory with what it is given, which a host may free."""
    if kernel != "lut":
        weights = weights.without_trellis()
    layout = Layout.of(weights, kernel)
    (*stack, outputs, inputs) = weights.shape
    count = math.prod(stack)
    tiles = -(-outputs // TILE)
    padded = -(-weights.stored_inputs // layout.span) * layout.span
    order = weights.order

    def by_output(floats: Floats) -> Floats:
        return bitstream.pad_last(floats.reshape(count, outputs), tiles * TILE).copy()

    return Packed(
        layout,
        outputs,
        inputs,
        padded,
        zero=0 if isinstance(weights.zero, Blockwise) else weights.zero,
        codes=_pack_codes(weights, layout, (count, tiles, layout.code_bytes(padded))),
        block_parameters=tuple(
            _pack_parameter(parameter, count, tiles, block_count(padded, parameter.size))
            for parameter in weights.block_parameters
        ),
        bias=None if bias is None else by_output(bias),
        output_scales=by_output(two_level.output_scales(weights)) if layout.is_two_level else None,
        order=None if order is None else np.pad(order, (0, padded - len(order)), constant_values=-1),
        hadamard=weights.hadamard,
    )


def _pack_codes(weights: Quantized, layout: Layout, shape: tuple[int, int, int]) -> NDArray[np.uint8]:
    tiles = arena.new_array(shape)
    row_bytes = shape[2] // TILE
    rows = weights.stream
    if rows.shape[-1] < row_bytes or not rows.flags.c_contiguous:
        rows = bitstream.pad_last(rows, row_bytes)
    settings = packer.Packing.fill(
        rows=rows,
        row_bytes=rows.shape[-1],
        outputs=weights.shape[-2],
        chunks=shape[2] // layout.code_bytes(layout.chunk),
        tiles=tiles,
        tile_bytes=shape[2],
        tile_count=shape[0] * shape[1],
    )
    Plan([Step(_packer(layout, jit.current_target()), settings)])(1)
    return tiles


@functools.cache
def _packer(layout: Layout, _: Target) -> int:
    is_ternary_lut = layout.kernel == "lut" and layout.coding == TERNARY
    return jit.native(packer.pack_codes, tuple(lines(layout)), layout.coding.width, is_ternary_lut)


def _pack_parameter(parameter: Blockwise, count: int, tiles: int, blocks: int) -> NDArray[np.uint8]:
    rows = np.ascontiguousarray(parameter.values)
    lines = arena.new_array((count, tiles, blocks * TILE * parameter.bits // 8))
    settings = packer.Packing.fill(
        rows=rows,
        row_bytes=rows.shape[-1] * rows.itemsize,
        outputs=rows.shape[-2],
        chunks=blocks,
        tiles=lines,
        tile_bytes=lines.shape[2],
        tile_count=count * tiles,
    )
    Plan([Step(jit.native(packer.pack_parameters, 8 * rows.itemsize, parameter.bits), settings)])(1)
    return lines
