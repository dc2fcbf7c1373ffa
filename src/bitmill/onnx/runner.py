"""A plan, as generated code runs it for ONNX Runtime."""

import ctypes

from bitmill.onnx.c_api import message
from bitmill.onnx.calling import Context
from bitmill.runtime import plan, topology
from bitmill.runtime.plan import Invocation, Plan
from bitmill.runtime.pool import function_address
from bitmill.simd import jit
from bitmill.simd.records import CACHE_LINE, Field, Memory, Record
from bitmill.simd.types import BYTES
from bitmill.simd.values import Operand, Value


class Runner(Record):
    run_program = Field(BYTES)
    program = Field(BYTES)
    rows_at_once = Field()
    scratch_per_row = Field()
    fixed_scratch = Field()
    threads = Field()  # This only shapes the tasks. The session's own pool runs them.
    allocate = Field(BYTES)
    free = Field(BYTES)
    out_of_memory = Field(BYTES)

    @classmethod
    def of(cls, steps: Plan, label: str) -> Memory:
        return cls.fill(
            run_program=jit.native(plan.run_program),
            program=steps.program,
            rows_at_once=steps.rows_at_once,
            scratch_per_row=steps.scratch_per_row,
            fixed_scratch=steps.fixed_scratch,
            threads=topology.host().prefill_threads,
            allocate=function_address(ctypes.pythonapi.PyMem_RawMalloc),
            free=function_address(ctypes.pythonapi.PyMem_RawFree),
            out_of_memory=message(label, "out of memory."),
        )

    def prepare(self, context: Context, call: Invocation, rows: Value, own_bytes: Operand = 0) -> Value:
        """Gives the call its program and scratch. Returns the memory to free, which starts with `own_bytes`."""
        scratch_bytes = self.fixed_scratch + self.scratch_per_row * rows.min(self.rows_at_once)
        memory = self.allocate(scratch_bytes + own_bytes + CACHE_LINE, returns=BYTES)
        context.fail_if(memory.eq(0), self.out_of_memory)
        call.program = self.program
        call.scratch = memory + own_bytes + (-(memory + own_bytes).as_integer() & CACHE_LINE - 1)
        call.first_row = 0
        call.stop_row = rows
        return memory
