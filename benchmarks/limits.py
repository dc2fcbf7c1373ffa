"""The roofline: a bare read of a layer's bytes, and its number of int8 products at the peak rate."""

from functools import partial

import numpy as np

from bitmill.checkpoints.store.packed_file import SECTOR
from bitmill.runtime.calls import Call, parallel
from bitmill.runtime.plan import Plan
from bitmill.runtime.step import Step
from bitmill.simd import jit
from bitmill.simd.records import Field, Record
from bitmill.simd.types import BYTES, I32, U8, U32

STREAMS = 4
LINE = 64
SUMS = 8
STEPS = 32


class Region(Record):
    start = Field(BYTES)
    lines = Field()


class Regions(Record):
    first = Field(BYTES)
    count = Field()
    sink = Field(BYTES)


def read(b):
    """Each thread reads its part of every region, and waits for no other."""
    call = Call.parameter(b)
    with parallel(b, call, call.threads) as (b, call, thread, _):
        regions = Regions(call.settings)
        seen = b.variable(b.constant(U32[LINE // 4], 0))
        with b.loop(0, regions.count) as index:
            region = Region(regions.first, index)
            length = region.lines // (call.threads * STREAMS) * LINE
            streams = [region.start + (thread * STREAMS + stream) * length for stream in range(STREAMS)]
            with b.loop(0, length, LINE) as offset:
                for stream in streams:
                    seen.value ^= (stream + offset).view(U32).load(LINE // 4)
        regions.sink.view(U32).store(seen.value)


def _joined(arrays):
    """The model cache keeps the arrays of each expert together. Those that lie end to end are read as one."""
    spans = []
    for array in sorted(arrays, key=lambda each: each.ctypes.data):
        start, nbytes = spans[-1] if spans else (array, -SECTOR)
        if (distance := array.ctypes.data - start.ctypes.data) < nbytes + SECTOR:
            spans[-1] = (start, distance + array.nbytes)
        else:
            spans.append((array, array.nbytes))
    return spans


def reader(arrays):
    """A function that reads these arrays in one native call, four streams a thread."""
    spans = [(array, array.nbytes) for array in arrays if array.flags.c_contiguous]
    spans += _joined(matrix for array in arrays if not array.flags.c_contiguous for matrix in array)
    first = Region.fill_array({"start": start, "lines": nbytes // LINE} for start, nbytes in spans)
    regions = Regions.fill(first=first, count=len(spans), sink=np.empty(LINE, np.uint8))
    return partial(Plan([Step(jit.native(read), regions)]), 1)


class Products(Record):
    count = Field()
    sink = Field(BYTES)


def multiply(b):
    """The target's quickest sum of byte products, on registers alone. On AVX2 it stays in 16 bits."""
    call = Call.parameter(b)
    with parallel(b, call, call.threads) as (b, call, _, _):
        job = Products(call.settings)
        target = b.target
        size = b.target.vector_bytes
        codes = job.sink.view(U8).load(size)
        activations = (job.sink + size).view(U8).load(size)
        seen = b.variable(codes.view(I32))
        with b.loop(0, job.count // call.threads, SUMS * STEPS * size):
            sums = [target.dot4(1) for _ in range(SUMS // target.registers_per_sum)]
            operand = seen.value.view(U8)
            for _ in range(STEPS * SUMS // len(sums)):
                for total in sums:
                    total.add(operand := target.pin(operand), activations)
            for total in sums:
                target.pin(total.total())
            seen.value = operand.view(I32)


def multiplier(count):
    """A function that does so many int8 products, shared among the threads."""
    plan = Plan([Step(jit.native(multiply), Products.fill(count=count, sink=np.ones(2 * LINE, np.uint8)))])
    return partial(plan, 1)


def of(matrices, rows):
    """The limit of so many rows times each packed matrix, as a contender: memory for one row, else arithmetic."""
    if rows == 1:
        return {"read": reader([array for matrix in matrices for array in (matrix.codes, *matrix.block_parameters)])}
    return {"int8": multiplier(rows * sum(matrix.outputs * matrix.inputs for matrix in matrices))}


def share(seconds):
    """Of the tighter limit, if both were measured."""
    limit = max(seconds.keys() & {"read", "int8"}, key=seconds.get)
    return f"{seconds[limit] / seconds['bitmill']:.0%} of {limit}"
