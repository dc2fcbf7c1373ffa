"""What extra threads cost when there are no free cores for them. Linux only.

python benchmarks/contention.py [--write]
"""

import os
import subprocess
import sys
import time

import numpy as np
import report
from matmul import enough_weights, run_all

import bitmill

ROUNDS = 9
WORKLOADS = {
    "decode, 1536 x 576": ((1536, 576), 1),
    "decode, 4096 x 4096": ((4096, 4096), 1),
    "prefill, 1536 x 576": ((1536, 576), 128),
}


def confine(cores):
    for thread in os.listdir("/proc/self/task"):  # noqa: PTH208
        os.sched_setaffinity(int(thread), cores)


def slowdown(layers, x, threads):
    """Samples last many scheduler slices, so that a thread that loses its core is counted."""
    samples = {1: [], threads: []}
    for _ in range(ROUNDS):
        for count, seconds in samples.items():
            bitmill.set_num_threads(count)
            start = time.perf_counter()
            passes = 0
            while time.perf_counter() - start < 0.2:
                run_all(layers, x)
                passes += 1
            seconds.append((time.perf_counter() - start) / passes)
    return f"{np.median(samples[threads]) / np.median(samples[1]):.2f}"


def rows():
    two_cores = sorted(os.sched_getaffinity(0))[:2]
    for name, (shape, m) in WORKLOADS.items():
        layers = [bitmill.Linear(w) for w in enough_weights(shape, 4, 32)[: 8 if m > 1 else None]]
        x = np.ones((m, shape[1]), np.float32)
        confine(two_cores[:1])
        crowded = slowdown(layers, x, 8)
        confine(two_cores)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                beside = slowdown(layers, x, 2)
            finally:
                busy.kill()
        yield {"Work": name, "8 threads on one core": crowded, "2 threads beside a busy process": beside}


if __name__ == "__main__":
    report.deliver("contention", rows(), "numpy", report.parser(__doc__).parse_args().write)
