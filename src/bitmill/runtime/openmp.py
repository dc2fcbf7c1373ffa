"""An executor made of a host's OpenMP threads. Those spin after each job, and would take the cores from ours."""

import functools

from bitmill.runtime.calls import Executor
from bitmill.simd import jit
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Memory, Record
from bitmill.simd.types import BYTES, I64


class _Host(Record):
    parallel = Field(BYTES)  # GOMP_parallel(function, data, threads, flags)
    threads = Field()


class _Job(Record):
    task = Field(BYTES)
    data = Field(BYTES)
    count = Field()
    next_task = Field()


@functools.cache
def executor(parallel: int, threads: int) -> Memory:
    host = _Host.fill(parallel=parallel, threads=threads)
    return Executor.fill(parallel_for=jit.native(parallel_for), context=host, threads=threads)


def parallel_for(b: Builder) -> None:
    inner, member = b.function()
    job = _Job.parameter(inner)
    with inner.forever() as claiming:
        index = job.atomic("next_task").add(1)
        claiming.leave_if(index >= job.count)
        job.task(job.data, index)

    host = _Host.parameter(b)
    task = b.parameter()
    count = b.parameter(I64)
    b.parameter(I64)
    job = _Job.on_stack(b, task=task, data=b.parameter(), count=count, next_task=0)
    host.parallel(member, job.address, host.threads, 0)
