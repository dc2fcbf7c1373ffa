"""Where a token's time goes: in which steps, and how much of it on one thread while the others wait.

python benchmarks/steps.py [--write] [--rows N] [--depth N] [--threads N] MODEL ...
"""

import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import report

import bitmill
from bitmill.engine.batch import Batch, ScheduledTokens
from bitmill.graph.fusion import fuse
from bitmill.graph.lowering import Lowering
from bitmill.runtime.calls import Call, Executor
from bitmill.simd import jit
from bitmill.simd.records import Field, Record
from bitmill.simd.types import BYTES, I64

TOTALS = ("ticks", "shared ticks", "barriers")


class Timed(Record):
    function = Field(BYTES)
    settings = Field(BYTES)
    totals = Field(I64.pointer)


class Counting(Record):
    executor = Field(BYTES)
    totals = Field(I64.pointer)


def ticks(b):
    return b.intrinsic("llvm.readcyclecounter", I64)


def timed(b):
    """Runs a step on an executor that counts its jobs."""
    inner, counting_for = b.function()
    counting = Counting.parameter(inner)
    job = [inner.parameter(), inner.parameter(I64), inner.parameter(I64), inner.parameter()]
    start = ticks(inner)
    Executor(counting.executor).parallel_for(Executor(counting.executor).context, *job)
    counting.totals[1] += ticks(inner) - start
    counting.totals[2] += 1

    call = Call.parameter(b)
    step = Timed(call.settings)
    context = Counting.on_stack(b, executor=call.executor, totals=step.totals)
    executor = Executor.on_stack(
        b,
        parallel_for=counting_for,
        context=context.address,
        threads=call.threads,
        further_nodes=call.nodes - 1,
        prefetch_hint=Executor(call.executor).prefetch_hint,
    )
    same = {name: getattr(call, name) for name in Call.fields if name not in ("settings", "executor")}
    start = ticks(b)
    step.function(Call.on_stack(b, settings=step.settings, executor=executor.address, **same).address)
    step.totals[0] += ticks(b) - start


def profile(decoder, rows, depth):
    """The seconds of one pass, and for each kind of step its `TOTALS` in one pass. A prompt skips the head."""
    lowering = Lowering(decoder.graph)
    stages = decoder.graph.stages if rows == 1 else decoder.graph.stages[:-1]
    lowered = [lowering.stage(stage, decoder.weights) for stage in stages]
    calls = [[step for stage in lowered for step in stage]] if rows == 1 else lowered  # As the decoder makes them.
    calls = list(map(fuse, calls))
    names = {address: kernel.__name__ for (kernel, *_), address in jit._addresses.items()}
    totals = {names[step.function]: np.zeros(len(TOTALS), np.int64) for call in calls for step in call}

    def wrapped(step):
        settings = Timed.fill(function=step.function, settings=step.settings, totals=totals[names[step.function]])
        return replace(step, function=jit.native(timed), settings=settings)

    plans = [
        lowering.plan(list(map(wrapped, call)), lowering.hidden, lowering.output, scratch_budget=1 << 30)
        for call in calls
    ]
    rng = np.random.default_rng(0)
    sequence = decoder.sequence()
    decoder.step([ScheduledTokens(sequence, rng.integers(decoder.graph.vocabulary, size=depth).tolist(), 0)])
    outputs = [np.empty((rows, argument.width), np.float32) for argument in (lowering.hidden, lowering.output)]
    seconds = []
    samples = []
    for _ in range(max(200 // rows, 5)):
        tokens = rng.integers(decoder.graph.vocabulary, size=rows).tolist()
        chunk = ScheduledTokens(sequence.fork(), tokens)
        batch = Batch(decoder.cache, [chunk])
        start = time.perf_counter()
        for plan in plans:
            plan(rows, batch.tokens, batch.given, *outputs)
        seconds.append(time.perf_counter() - start)
        samples.append(np.array(list(totals.values())))
        for total in totals.values():
            total[:] = 0
    return np.median(seconds), dict(zip(totals, np.median(samples, axis=0), strict=True))


def describe(model, rows, depth):
    seconds, totals = profile(bitmill.load(model).loaded.decoder, rows, depth)
    totals["all"] = sum(totals.values())
    microseconds = 1e6 * seconds / totals["all"][0]
    for name, (whole, shared, barriers) in totals.items():
        yield {
            "Model": Path(model).name.removesuffix(".gguf"),
            "Step": name,
            "µs": f"{whole * microseconds:.0f}",
            "On one thread, µs": f"{(whole - shared) * microseconds:.0f}",
            "Barriers": f"{barriers:.0f}",
        }


def main():
    parser = report.parser(__doc__)
    parser.add_argument("models", nargs="+")
    for name, default in {"rows": 1, "depth": 128, "threads": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    bitmill.set_num_threads(arguments.threads)
    rows = (row for model in arguments.models for row in describe(model, arguments.rows, arguments.depth))
    report.deliver("steps", rows, "llvmlite", arguments.write)


if __name__ == "__main__":
    main()
