"""What the machine allows: a bare read of a layer's bytes."""

import numpy as np

from bitmill import jit
from bitmill.runtime.calls import Call, parallel
from bitmill.runtime.plan import Plan, Step
from bitmill.simd.records import Field, Record
from bitmill.simd.types import BYTES, U32

STREAMS = 4
LINE = 64


class Region(Record):
    start = Field(BYTES)
    lines = Field()
    sink = Field(BYTES)


def read(b):
    call = Call.parameter(b)
    with parallel(b, call, call.threads) as (b, call, thread, _):
        region = Region(call.settings)
        length = region.lines // (call.threads * STREAMS) * LINE
        streams = [region.start + (thread * STREAMS + stream) * length for stream in range(STREAMS)]
        seen = b.variable(b.constant(U32[LINE // 4], 0))
        with b.loop(0, length, LINE) as offset:
            for stream in streams:
                seen.value ^= (stream + offset).view(U32).load(LINE // 4)
        region.sink.view(U32).store(seen.value)


def reader(arrays):
    """A function that reads these arrays in one native call, four streams a thread."""
    sink = np.empty(LINE, np.uint8)
    regions = (Region.fill(start=array, lines=array.nbytes // LINE, sink=sink) for array in arrays)
    plan = Plan([(Step(jit.native(read), region), []) for region in regions])
    return lambda: plan(1)
