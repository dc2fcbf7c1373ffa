"""The generated code of the thread pool.

Threads claim tasks from one counter. A caller works too, and waits only for tasks that were
claimed, never for a worker to turn up. All spin briefly, and then sleep on a lock.
"""

from bitmill.simd.atomics import Atomic
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.types import BYTES, I64

_PAUSES_PER_ROUND = 64  # A round takes one to three microseconds.
_WORKER_ROUNDS = 200
_CALLER_ROUNDS = 100
_CALLER_ASLEEP = 1 << 62  # A flag in `unfinished`.


class Pool(Record):
    unclaimed = Field()
    unfinished = Field()
    task = Field(BYTES)
    data = Field(BYTES)
    count = Field()
    taken = Field()  # One caller at a time has the workers. Any others work alone.
    helpers = Field()  # How many of the workers may work.
    workers = Field(BYTES)
    caller_lock = Field(BYTES)
    # The operating system arrives as pointers.
    acquire = Field(BYTES)
    release = Field(BYTES)
    yield_core = Field(BYTES)

    def atomic(self, name: str) -> Atomic:
        return Atomic(self.address_of(name))


class Worker(Record):
    pool = Field(BYTES)
    index = Field()
    lock = Field(BYTES)
    sleeping = Field()

    @property
    def asleep(self) -> Atomic:
        """Whoever clears this flag for a sleeper releases its lock."""
        return Atomic(self.address_of("sleeping"))


def parallel_for(b: Builder) -> None:
    pool = Pool.parameter(b)
    task = b.parameter()
    count = b.parameter(I64)
    _ = b.parameter(I64)
    data = b.parameter()
    with b.when(~pool.atomic("taken").replace(0, 1)):
        with b.loop(0, count) as index:
            task(data, index)
        b.finish()

    pool.task = task
    pool.data = data
    pool.count = count
    pool.unfinished = count
    pool.atomic("unclaimed").exchange(count)
    with b.loop(0, pool.atomic("helpers").load().min(count - 1)) as index:
        worker = Worker(pool.workers, index)
        with b.when(worker.asleep.load().ne(0)), b.when(worker.asleep.replace(1, 0)):
            pool.release(worker.lock)
    _run_unclaimed_tasks(b, pool)

    spins = b.variable(0)
    with b.forever() as waiting:
        waiting.leave_if(pool.atomic("unfinished").load().eq(0))
        spins.value += 1
        b.target.pause(b)
        # Sleeping frees this core for a worker that lost its own in the middle of a task.
        tired = spins.value > _CALLER_ROUNDS * _PAUSES_PER_ROUND
        with b.when(tired), b.when(pool.atomic("unfinished").add(_CALLER_ASLEEP).ne(0)):
            pool.acquire(pool.caller_lock, 1)
        waiting.leave_if(tired)
    pool.atomic("taken").exchange(0)


def work(b: Builder) -> None:
    """A worker thread's whole life."""
    worker = Worker.parameter(b)
    pool = Pool(worker.pool)
    idle_rounds = b.variable(0)
    with b.forever():
        wanted = worker.index < pool.atomic("helpers").load()
        with b.loop(0, _PAUSES_PER_ROUND):
            with b.when(wanted & (pool.atomic("unclaimed").load() > 0)):
                _run_unclaimed_tasks(b, pool)
                idle_rounds.value = 0
            b.target.pause(b)
        with b.when(idle_rounds.value > 0):
            pool.yield_core()
        idle_rounds.value += 1
        with b.when(idle_rounds.value > _WORKER_ROUNDS):
            idle_rounds.value = 0
            worker.asleep.exchange(1)
            stays_up = b.variable(wanted & (pool.atomic("unclaimed").load() > 0))
            with b.when(stays_up.value):
                stays_up.value = worker.asleep.replace(1, 0)
            with b.when(~stays_up.value):
                pool.acquire(worker.lock, 1)


def _run_unclaimed_tasks(b: Builder, pool: Pool) -> None:
    with b.forever() as claiming:
        left = pool.atomic("unclaimed").load()
        claiming.leave_if(left <= 0)
        with b.when(pool.atomic("unclaimed").replace(left, left - 1)):
            # The claim keeps this job open, so only now is it safe to read what the job is.
            pool.task(pool.data, pool.count - left)
            with b.when(pool.atomic("unfinished").add(-1).eq(_CALLER_ASLEEP + 1)):
                pool.release(pool.caller_lock)
