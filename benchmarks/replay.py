"""Predicts the time on many cores. Each task is timed on one thread, and the pool's schedule is replayed on N.

python benchmarks/replay.py [--write] [--rows N] [--depth N] [--cores N ...] [--barrier µs] [--bandwidth GB/s] MODEL ...

The tasks are cut as N threads would cut them. The replay knows nothing of caches that are shared, of lines that move
between cores, or of clocks that slow down. It is checked against this machine's own cores, with their measured barrier
and bandwidth.
"""

import heapq
import math
import time
from pathlib import Path
from typing import NamedTuple

import limits
import numpy as np
import report

import bitmill
from bitmill.engine.batch import Batch, ScheduledTokens
from bitmill.graph.lowering import Lowering
from bitmill.graph.operations import Experts
from bitmill.kernels.attention.pages import PAGE
from bitmill.runtime import pool
from bitmill.runtime.calls import Call, Executor, parallel
from bitmill.runtime.plan import Plan
from bitmill.runtime.step import Step
from bitmill.simd import jit
from bitmill.simd.atomics import Atomic
from bitmill.simd.records import Field, Record
from bitmill.simd.types import BYTES, I64

REAL_CORES = 2
EMPTY_JOBS = 1000
MAX_EVENTS = 1 << 21
JOB, TASK, END = range(3)  # An event is the start of a job, the end of a task, or the end of the pass.


class Log(Record):
    events = Field(I64.pointer)  # Their number, and then each one's kind, tick and step's settings.

    def add(self, b, kind, settings=0):
        count = self.events[0]
        self.events[0] = count + 1
        self.events[count * 3 + 1] = kind
        self.events[count * 3 + 2] = b.intrinsic("llvm.readcyclecounter", I64)
        self.events[count * 3 + 3] = settings


def logging_for(b):
    """An executor's `parallel_for` that runs the tasks in turn."""
    log = Log.parameter(b)
    task, count, _, data = b.parameter(), b.parameter(I64), b.parameter(I64), b.parameter()
    log.add(b, JOB, Call(data.view(BYTES).load()).settings.as_integer())  # A task's data starts with its call.
    with b.loop(0, count) as index:
        task(data, index)
        log.add(b, TASK)


def mark_end(b):
    Log(Call.parameter(b).settings).add(b, END)


def empty_jobs(b):
    """Each task lasts until every thread has one, so a job takes one round trip through the pool."""
    call = Call.parameter(b)
    with b.loop(1, EMPTY_JOBS + 1) as job, parallel(b, call, call.threads, job) as (b, call, _, (job,)):
        arrivals = Arrivals(call.settings).atomic("count")
        arrivals.add(1)
        with b.forever() as waiting:
            waiting.leave_if(arrivals.load() >= job * call.threads)


class Arrivals(Record):
    count = Field()

    def atomic(self, name):
        return Atomic(self.address_of(name))


class Recording(NamedTuple):
    """Times are in seconds."""

    serial: float
    jobs: dict[int, list[list[float]]]  # The times of each job's tasks, by the address of its step's settings.


class Pass:
    """One step of a model, on `rows` new tokens after `depth`. A prompt skips the head."""

    def __init__(self, decoder, rows, depth):
        self._decoder = decoder
        self._rows = rows
        self._rng = np.random.default_rng(0)
        self._sequence = decoder.sequence()
        decoder.step([ScheduledTokens(self._sequence, self._tokens(depth), 0)])
        self._events = np.zeros(3 * MAX_EVENTS + 1, np.int64)
        self._log = Log.fill(events=self._events)
        lowering = Lowering(decoder.graph)
        stages = decoder.graph.stages if rows == 1 else decoder.graph.stages[:-1]
        mark = Step(jit.native(mark_end), self._log)
        steps = [mark, *(step for stage in stages for step in lowering.stage(stage, decoder.weights)), mark]
        self._plan = lowering.plan(steps, lowering.hidden, lowering.output, scratch_budget=1 << 32)
        self._plan._rows_per_thread = rows + 1  # One native call, as on many cores.
        self._outputs = [np.ones((rows, each.width), np.float32) for each in (lowering.hidden, lowering.output)]
        self.nbytes = {step.settings.address: self._bytes_read(step, depth) for step in steps if step.settings}

    def run(self, threads):
        bitmill.set_num_threads(threads)
        repeats = 5 if self._rows == 1 else 1  # The first may wait for a worker to wake.
        return np.median([self._timed(self._plan) for _ in range(repeats)])

    def record(self, threads):
        executor = Executor.fill(parallel_for=jit.native(logging_for), context=self._log, threads=threads)
        seconds = self._timed(lambda *arguments: pool.call_on(executor.address, self._plan, *arguments))
        kinds, ticks, steps = self._events[1 : 1 + 3 * self._events[0]].reshape(-1, 3).T.copy()
        lengths = np.diff(ticks) * seconds / (ticks[-1] - ticks[0])
        return kinds[1:], lengths, steps[1:]

    def _timed(self, run):
        chunk = ScheduledTokens(self._sequence if self._rows == 1 else self._sequence.fork(), self._tokens(self._rows))
        batch = Batch(self._decoder.cache, [chunk])
        self._events[0] = 0
        start = time.perf_counter()
        run(self._rows, batch.tokens, batch.given, *self._outputs)
        return time.perf_counter() - start

    def _tokens(self, count):
        return self._rng.integers(self._decoder.graph.vocabulary, size=count).tolist()

    def _bytes_read(self, step, depth):
        """A step's settings lead to its weights, and a mixture's to those of its first expert."""
        decoder = self._decoder
        kernel = jit.kernel_at(step.function)[0].__name__
        nbytes = sum(array[0].nbytes for array in step.settings.reachable() if array.ndim == 3)
        if kernel == "attend":
            return np.mean([layer.page_bytes for layer in decoder.cache.lowering.layers]) * depth / PAGE
        if kernel == "mix":
            operation = decoder.graph.all_of(Experts)[0]
            experts = decoder.weights.mixtures[operation.stem].experts
            return nbytes * experts * (1 - (1 - operation.routing.k / experts) ** self._rows)
        return nbytes if kernel.startswith("project") else 0


def median_recording(recordings):
    """Takes each event's median over the passes. Routing may change a prompt's tasks, and then one pass serves."""
    kinds, lengths, steps = sorted(recordings, key=lambda each: each[1].sum())[len(recordings) // 2]
    if all(np.array_equal(kinds, other) for other, *_ in recordings):
        typical = np.median([each for _, each, _ in recordings], axis=0)
        lengths = typical * lengths.sum() / typical.sum()
    jobs = {}
    for kind, length, step in zip(kinds, lengths, steps, strict=True):
        if kind == JOB:
            jobs.setdefault(step, []).append(tasks := [])
        elif kind == TASK:
            tasks.append(length)
    return Recording(lengths[kinds != TASK].sum(), jobs)


def makespan(tasks, cores):
    """As in the pool, a thread that is free takes the next task."""
    free_at = [0.0] * cores
    for task in tasks:
        heapq.heapreplace(free_at, free_at[0] + task)
    return max(free_at)


def predict(recording, nbytes, cores, barrier, bandwidth):
    """Returns the seconds on one thread, in barriers, and in tasks, which may wait for memory."""
    computing = {step: sum(makespan(tasks, cores) for tasks in jobs) for step, jobs in recording.jobs.items()}
    in_tasks = sum(max(seconds, nbytes.get(step, 0) / bandwidth) for step, seconds in computing.items())
    return recording.serial, barrier * sum(map(len, recording.jobs.values())), in_tasks


def measure_barrier():
    plan = Plan([Step(jit.native(empty_jobs), Arrivals.fill())])
    return seconds_of(lambda: plan(1)) / EMPTY_JOBS


def seconds_of(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def describe(model, arguments):
    decoder = bitmill.load(model, draft=None).loaded.decoder
    step = Pass(decoder, arguments.rows, arguments.depth)
    weights = [array for stack in decoder.weights.stacks for array in (stack.codes, *stack.block_parameters)]
    read = limits.reader(weights)
    counts = [REAL_CORES, *arguments.cores]
    recordings = {cores: [] for cores in counts}
    measured = []
    for _ in range(31 if arguments.rows == 1 else 9):
        for cores in counts:
            recordings[cores].append(step.record(cores))
        measured.append([step.run(1), step.run(REAL_CORES), seconds_of(read), measure_barrier()])
    one, real, reading, own_barrier = np.median(measured, axis=0)
    for cores in counts:
        is_real = cores == REAL_CORES
        barrier = own_barrier if is_real else arguments.barrier * 1e-6
        bandwidth = sum(each.nbytes for each in weights) / reading if is_real else arguments.bandwidth * 1e9
        parts = predict(median_recording(recordings[cores]), step.nbytes, cores, barrier, bandwidth)
        yield {
            "Model": Path(model).name.removesuffix(".gguf"),
            "Phase": "Decode" if arguments.rows == 1 else "Prefill",
            "Cores": cores,
            "Barrier, µs": f"{barrier * 1e6:.1f}",
            "GB/s": f"{bandwidth / 1e9:.0f}" if math.isfinite(bandwidth) else "no limit",
            "One thread, ms": f"{one * 1e3:.1f}",
            "Serial, barriers, tasks, ms": " + ".join(f"{part * 1e3:.2f}" for part in parts),
            "Predicted": f"{one / sum(parts):.2f}x",
            "Measured": f"{one / real:.2f}x" if is_real else "",
        }


def main():
    parser = report.parser(__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--cores", type=int, nargs="+", default=[16, 64])
    for name, default in {"rows": 1, "depth": 128, "barrier": 2.0, "bandwidth": math.inf}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    arguments = parser.parse_args()
    rows = (row for model in arguments.models for row in describe(model, arguments))
    report.deliver("replay decode" if arguments.rows == 1 else "replay prefill", rows, "llvmlite", arguments.write)


if __name__ == "__main__":
    main()
