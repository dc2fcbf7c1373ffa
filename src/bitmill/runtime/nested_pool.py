"""An executor made of a host's threads, for the length of one plan.

A host's `parallel_for` takes microseconds to start and to end, and a token needs hundreds of them. So it is called
once. The first of its tasks to start runs the plan, and the others take that one's jobs until it is done.
"""

from collections.abc import Callable

from bitmill.runtime.calls import Executor
from bitmill.runtime.plan import Invocation
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record, Separate
from bitmill.simd.types import BYTES, I64
from bitmill.simd.values import Value

_PAUSES_PER_YIELD = 512
_DISBANDED = -1


class _NestedPool(Record):
    tickets = Field()  # The job's tasks that nobody has taken.
    task = Field(BYTES)
    data = Field(BYTES)
    count = Field()
    run_program = Field(BYTES)
    invocation = Field(BYTES)
    yield_core = Field(BYTES)
    arrivals = Field()
    finished = Separate()


def run(b: Builder, host: Executor, run_program: Value, invocation: Invocation, yield_core: Value) -> None:
    known = {"run_program": run_program, "invocation": invocation.address, "yield_core": yield_core}
    nested_pool = _NestedPool.on_stack(b, tickets=0, arrivals=0, **known)
    executor = Executor.on_stack(
        b,
        parallel_for=_parallel_for(b),
        context=nested_pool.address,
        threads=host.threads,
        further_nodes=0,
        prefetch_hint=0,
    )
    invocation.executor = executor.address
    host.parallel_for(host.context, _member(b), host.threads, 0, nested_pool.address)


def _member(outer: Builder) -> Value:
    b, address = outer.function()
    nested_pool = _NestedPool.parameter(b)
    b.parameter(I64)
    with b.when(nested_pool.atomic("arrivals").add(1).eq(0)):
        nested_pool.run_program(nested_pool.invocation)
        nested_pool.atomic("tickets").exchange(_DISBANDED)
    _work_until(b, nested_pool, lambda: nested_pool.atomic("tickets").load().eq(_DISBANDED))
    return address


def _parallel_for(outer: Builder) -> Value:
    b, address = outer.function()
    nested_pool = _NestedPool.parameter(b)
    nested_pool.task = b.parameter()
    nested_pool.count = count = b.parameter(I64)
    b.parameter(I64)
    nested_pool.data = b.parameter()
    nested_pool.finished = 0
    nested_pool.atomic("tickets").exchange(count)
    _work_until(b, nested_pool, lambda: nested_pool.atomic("finished").load().eq(count))
    return address


def _work_until(b: Builder, nested_pool: _NestedPool, is_over: Callable[[], Value]) -> None:
    pauses = b.variable(0)
    with b.forever() as working:
        left = nested_pool.atomic("tickets").load()
        # A ticket keeps its job open, so only then is it safe to read what the job is.
        with b.when(left > 0), b.when(nested_pool.atomic("tickets").replace(left, left - 1)):
            nested_pool.task(nested_pool.data, nested_pool.count - left)
            nested_pool.atomic("finished").add(1)
            pauses.value = 0
        with b.when(left <= 0):
            working.leave_if(is_over())
            b.target.pause(b)
            pauses.value += 1
            with b.when((pauses.value % _PAUSES_PER_YIELD).eq(0)):
                nested_pool.yield_core()
