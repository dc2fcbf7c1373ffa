"""Matrices that take the same input. It is packed once for each form in which they need it."""

from collections.abc import Hashable, Sequence

import numpy as np

from bitmill.kernels.matmul.packed import Packed
from bitmill.kernels.matmul.records import MatrixRecord
from bitmill.runtime.calls import Call, RowsOf, parallel_rows
from bitmill.runtime.rowwise import Chain
from bitmill.simd.builder import Builder
from bitmill.simd.records import CACHE_LINE, Field, Memory, Record
from bitmill.simd.types import BYTES, F32, I64


class SharedInput(Record):
    matrices = Field(BYTES)
    count = Field()
    forms = Field(I64.pointer)  # For each form, the index of a matrix that takes it.
    form_count = Field()
    packed_x_bytes = Field()  # A row in all forms.


class InputCall(Call):
    x = RowsOf(F32)


def shared_input(stacks: Sequence[Packed]) -> tuple[Memory, int]:
    """A `SharedInput`, and its `packed_x_bytes`."""
    matrices: list[Memory] = []
    forms: list[int] = []
    offsets: dict[Hashable, int] = {}
    count = nbytes = 0
    for stack in stacks:
        layout = stack.layout
        coding = layout.coding
        bound = (layout.is_winograd, layout.block, coding.highest_level) if layout.bounds_x else None
        rounding = () if layout.kernel == "float" else (layout.group, stack.zero, coding.top, coding.trellis, bound)
        form = (layout.kernel, rounding, stack.padded_inputs, id(stack.order), id(stack.hadamard))
        if form not in offsets:
            offsets[form] = nbytes
            nbytes += stack.packed_x_bytes
            forms.append(count)
        matrices.append(stack.matrices(offsets[form]))
        count += len(stack)
    nbytes |= CACHE_LINE  # An odd number of lines, so that rows do not evict each other.
    record = SharedInput.fill(
        matrices=Memory.join(matrices),
        count=count,
        forms=np.array(forms, np.int64),
        form_count=len(forms),
        packed_x_bytes=nbytes,
    )
    return record, nbytes


def pack_x_rows(b: Builder, call: InputCall, shared: SharedInput) -> None:
    """Runs the prologue on each row, and packs that row of x into the start of the call's scratch memory."""
    cost = MatrixRecord(shared.matrices).inputs + Chain(call.prologue).cost
    with parallel_rows(b, call, call.rows, cost, shared.address) as (b, call, row, (address,)):
        Chain(call.prologue).run(b, call, (row, row + 1))
        shared = SharedInput(address)
        with b.loop(0, shared.form_count) as form:
            matrix = MatrixRecord(shared.matrices, shared.forms[form])
            packed_x = call.scratch + (row * shared.packed_x_bytes + matrix.packed_x_offset)
            matrix.pack_x(matrix.address, call.x[row], packed_x)
