"""The generated code of the thread pool.

A job is announced in one word. Thread i starts on task i, which it claims in a cache line that no other worker writes,
so more cores add no queue to the start of a job. Further tasks come from one counter. The caller works too, and then
takes any first task that is unclaimed: it never waits for a worker to arrive. All spin briefly, and then sleep.
Sleepers are woken as a tree, in which each thread wakes two more.

On N NUMA nodes, thread i is on node i % N. Each node has its own run of the tasks and its own counter. A thread takes
another node's tasks only when its own are gone.
"""

from bitmill.runtime.calls import share
from bitmill.simd.atomics import Atomic
from bitmill.simd.builder import Builder
from bitmill.simd.records import CACHE_LINE, Field, Record, Separate
from bitmill.simd.types import BYTES, I64
from bitmill.simd.values import Operand, Value

MAX_THREADS = 1024
_PAUSES_PER_ROUND = 64  # A round takes one to three microseconds.
_BYTES_PER_PAUSE = 512
_MAX_AHEAD = 256 << 10  # Bytes, which must stay in the second-level cache.
_WORKER_ROUNDS = 200
_CALLER_ROUNDS = 100
# A worker's state is its last job's number plus one of these. An announcement is that number plus its helpers.
_RUNNING, _CALLER_ASLEEP, _DONE = range(3)
_NEXT_JOB = MAX_THREADS


class Pool(Record):
    announcement = Field()
    task = Field(BYTES)
    data = Field(BYTES)
    count = Field()
    prefetch_hint = Field(BYTES)  # These two are a `PrefetchHint`.
    prefetch_share = Field()
    nodes = Field()
    counters = Field(BYTES)  # A `Counter` for each node.
    taken = Separate()  # One caller at a time has the workers. Any others work alone.
    sleepers = Separate()
    workers = Field(BYTES)
    caller_lock = Field(BYTES)
    # The operating system arrives as pointers.
    acquire = Field(BYTES)
    release = Field(BYTES)
    yield_core = Field(BYTES)


class Team(Record):
    """Some of the pool's threads: the context of an `Executor`."""

    pool = Field(BYTES)
    threads = Field()
    nodes = Field()


class Counter(Record):
    next_task = Field()
    gap = Separate()

    @property
    def next(self) -> Atomic:
        return self.atomic("next_task")


class Worker(Record):
    pool = Field(BYTES)
    index = Field()
    lock = Field(BYTES)
    sleeping = Field()
    state = Separate()

    @property
    def asleep(self) -> Atomic:
        """Whoever clears this flag for a sleeper releases its lock."""
        return self.atomic("sleeping")

    @property
    def progress(self) -> Atomic:
        return self.atomic("state")


class _Waiting:
    """A thread that would leave the memory bus idle fetches the weights that it will need next."""

    def __init__(self, b: Builder, pool: Pool) -> None:
        self._b = b
        self._pool = pool
        self._next = b.variable(pool.prefetch_hint)
        self._left = b.variable(0)

    def look_ahead(self, thread: Operand) -> None:
        share = self._pool.prefetch_share
        self._next.value = self._pool.prefetch_hint + share * thread
        self._left.value = share.min(_MAX_AHEAD)

    def pause(self) -> None:
        with self._b.when(self._left.value > 0):
            for offset in range(0, _BYTES_PER_PAUSE, CACHE_LINE):
                (self._next.value + offset).prefetch(level=2)
            self._next.value += _BYTES_PER_PAUSE
            self._left.value -= _BYTES_PER_PAUSE
        self._b.target.pause(self._b)


def parallel_for(b: Builder) -> None:
    team = Team.parameter(b)
    pool = Pool(team.pool)
    task = b.parameter()
    count = b.parameter(I64)
    _ = b.parameter(I64)
    data = b.parameter()
    with b.when(~pool.atomic("taken").replace(0, 1)):
        with b.loop(0, count) as index:
            task(data, index)
        b.finish()

    threads = team.threads.min(count)
    helpers = threads - 1
    nodes = (threads % team.nodes).eq(0).select(team.nodes, 1)
    job = _job_of(pool.announcement) + _NEXT_JOB
    with b.when(count > threads), b.loop(0, nodes) as node:
        Counter(pool.counters, node).next_task = share(count, node, nodes)[0] + threads // nodes
    pool.nodes = nodes
    pool.task = task
    pool.data = data
    pool.count = count
    pool.atomic("announcement").exchange(job + helpers)
    _wake_next(b, pool, b.constant(I64, 0), helpers)
    _run_tasks(b, pool, b.constant(I64, 0), helpers)

    with b.loop(0, helpers) as index:
        worker = Worker(pool.workers, index)
        with b.when(_claim(b, worker, job, _DONE)):
            task(data, _first_task(pool, index + 1))
    waiting = _Waiting(b, pool)
    waiting.look_ahead(0)
    with b.loop(0, helpers) as index:
        _wait_for(b, pool, Worker(pool.workers, index), job, waiting)
    pool.atomic("taken").exchange(0)


def work(b: Builder) -> None:
    """A worker thread's whole life."""
    worker = Worker.parameter(b)
    pool = Pool(worker.pool)
    index = worker.index
    seen = b.variable(0)
    waiting = _Waiting(b, pool)
    idle_rounds = b.variable(0)
    with b.forever():
        with b.loop(0, _PAUSES_PER_ROUND):
            announcement = pool.atomic("announcement").load()
            with b.when(announcement.ne(seen.value)):
                seen.value = announcement
                job = _job_of(announcement)
                with b.when(index < announcement - job):
                    idle_rounds.value = 0
                    _wake_next(b, pool, index + 1, announcement - job)
                    # The claim keeps this job open, so only then is it safe to read what the job is.
                    with b.when(_claim(b, worker, job, _RUNNING)):
                        waiting.look_ahead(index + 1)
                        _run_tasks(b, pool, index + 1, announcement - job)
                        with b.when(worker.progress.exchange(job + _DONE).eq(job + _CALLER_ASLEEP)):
                            pool.release(pool.caller_lock)
            waiting.pause()
        with b.when(idle_rounds.value > 0):
            pool.yield_core()
        idle_rounds.value += 1
        with b.when(idle_rounds.value > _WORKER_ROUNDS):
            idle_rounds.value = 0
            _sleep(b, pool, worker, seen.value)


def _job_of(announcement: Value) -> Value:
    return announcement & -_NEXT_JOB


def _claim(b: Builder, worker: Worker, job: Value, state: int) -> Value:
    """Whether the worker's first task was still there to take."""
    before = worker.progress.load()
    is_ours = b.variable(before < job)
    with b.when(is_ours.value):
        is_ours.value = worker.progress.replace(before, job + state)
    return is_ours.value


def _wake_next(b: Builder, pool: Pool, thread: Value, helpers: Value) -> None:
    with b.when(pool.atomic("sleepers").load() > 0), b.loop(thread * 2, (thread * 2 + 2).min(helpers)) as index:
        worker = Worker(pool.workers, index)
        with b.when(worker.asleep.load().ne(0)), b.when(worker.asleep.replace(1, 0)):
            pool.release(worker.lock)


def _first_task(pool: Pool, thread: Value) -> Value:
    return share(pool.count, thread % pool.nodes, pool.nodes)[0] + thread // pool.nodes


def _run_tasks(b: Builder, pool: Pool, thread: Value, helpers: Value) -> None:
    task = pool.task
    data = pool.data
    count = pool.count
    nodes = pool.nodes
    task(data, _first_task(pool, thread))
    with b.when(count > helpers + 1), b.loop(thread, thread + nodes) as turn:
        _, stop = share(count, turn % nodes, nodes)
        counter = Counter(pool.counters, turn % nodes)
        with b.forever() as claiming:
            index = counter.next.add(1)
            claiming.leave_if(index >= stop)
            task(data, index)


def _wait_for(b: Builder, pool: Pool, worker: Worker, job: Value, waiting: _Waiting) -> None:
    spins = b.variable(0)
    with b.forever() as spinning:
        spinning.leave_if(worker.progress.load().eq(job + _DONE))
        spins.value += 1
        waiting.pause()
        # Sleeping frees this core for a worker that lost its own in the middle of a task.
        tired = spins.value > _CALLER_ROUNDS * _PAUSES_PER_ROUND
        with b.when(tired), b.when(worker.progress.replace(job + _RUNNING, job + _CALLER_ASLEEP)):
            pool.acquire(pool.caller_lock, 1)


def _sleep(b: Builder, pool: Pool, worker: Worker, seen: Value) -> None:
    pool.atomic("sleepers").add(1)
    worker.asleep.exchange(1)
    stays_up = b.variable(pool.atomic("announcement").load().ne(seen))
    with b.when(stays_up.value):
        stays_up.value = worker.asleep.replace(1, 0)
    with b.when(~stays_up.value):
        pool.acquire(worker.lock, 1)
    pool.atomic("sleepers").add(-1)
