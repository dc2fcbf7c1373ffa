"""A mixture that reads its experts from disk, beside the same model in memory and a bare read of what it missed.

python benchmarks/offload.py [--write] MODEL=GB ...

The peaks of memory are of processes of their own: a first start with an empty cache, and then a second. Each reads a
prompt of 600 tokens. The bare read keeps its queue full with a token's missed experts, and checks nothing.
"""

import mmap
import os
import subprocess
import sys
import tempfile
import time
import warnings
from itertools import cycle
from pathlib import Path

import numpy as np
import report
from engine import THREADS, request_for
from speculative import NEW_CODE, PROSE

import bitmill
from bitmill.engine.offload.read_queues import MAX_READS, Read, queue_for

ANSWER = 128
LANDING_BYTES = 256 << 20  # For the bare read. Like experts' slots, it is larger than the CPU's caches.
TURN = 8  # Tokens.
PEAK = """
import resource, sys, warnings, bitmill
warnings.simplefilter("ignore")
model = bitmill.load(sys.argv[1], memory_gb=float(sys.argv[2]))
model.complete(list(range(100, 700)), max_tokens=32, temperature=1, ignore_eos=True)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""


def peaks(name, gigabytes):
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"BITMILL_CACHE_DIR": cache, "BITMILL_NUM_THREADS": str(THREADS)}
        command = [sys.executable, "-c", PEAK, name, gigabytes]
        return [int(subprocess.check_output(command, env=environment)) / 1e9 for _ in range(2)]


class BareReader:
    def __init__(self, cache):
        self.missed = []
        self._queue = queue_for(cache.residents.reader.file)
        pieces = cache.residents.pieces
        size = max(piece.nbytes for piece in pieces)
        pages = mmap.mmap(-1, LANDING_BYTES // size * size, access=mmap.ACCESS_COPY)
        pages.madvise(mmap.MADV_HUGEPAGE)
        self._buffers = np.frombuffer(pages, np.uint8).reshape(-1, size)
        self._buffers[...] = 0
        self._next = cycle(self._buffers)
        count = cache._count
        cache._count = lambda *arguments: self.missed.extend(pieces[expert] for expert in count(*arguments))

    def __call__(self, pieces):
        reads = [Read(0, piece.start, next(self._next)[: piece.nbytes].data) for piece in pieces]
        under_way = 0
        while reads or under_way:
            batch, reads = reads[: MAX_READS - under_way], reads[MAX_READS - under_way :]
            self._queue.submit(batch)
            under_way += len(batch) - len(self._queue.collect(wait=True))


def seconds_of(run, *arguments):
    start = time.perf_counter()
    run(*arguments)
    return time.perf_counter() - start


def describe(name, gigabytes, peak):
    warnings.simplefilter("ignore")
    whole, limited = (bitmill.load(name, draft=None, memory_gb=each) for each in (None, float(gigabytes)))
    cache = limited.loaded.decoder.expert_cache
    bare = BareReader(cache)
    settings = {"max_tokens": ANSWER, "ignore_eos": True, "temperature": 0.8, "seed": 0, "logprobs": True}
    is_chat = bool(whole.loaded.processor.template.source)
    prompts = [*PROSE[:2], *NEW_CODE[:2]] if is_chat else np.arange(100, 164).reshape(2, -1).tolist()
    times = []
    found = np.zeros(2)
    for prompt in prompts:
        requests = {model: request_for(model, prompt, settings) for model in (whole, limited)}
        for model, request in requests.items():
            model.engine.add_requests(model.loaded, [request])
            model.engine.run_until(lambda r=request: r.answer_length)
        found -= (cache.hits, cache.misses)
        while not requests[whole].is_done:
            computing = [seconds_of(whole.engine.step) for _ in range(TURN) if whole.engine.has_work]
            steps = []
            for _ in computing:
                bare.missed = []
                steps.append((seconds_of(limited.engine.step), bare.missed))
            times += [
                (own, step, seconds_of(bare, missed)) for own, (step, missed) in zip(computing, steps, strict=True)
            ]
        found += (cache.hits, cache.misses)
        assert requests[whole].outputs == requests[limited].outputs
    computing, token, reading = np.median(times, axis=0)
    return {
        "Model": Path(name).name.removesuffix(".gguf"),
        "GB": f"{whole.loaded.nbytes / 1e9:.2f}",
        "memory_gb": gigabytes,
        "Peak GB, first start and later": f"{peak[0]:.2f} and {peak[1]:.2f}",
        "Experts found in memory": f"{found[0] / found.sum():.0%}",
        "Tokens/s": f"{1 / token:.0f}",
        "In memory": f"{1 / computing:.0f}",
        "Bare read, ms": f"{reading * 1e3:.1f}",
        "Over the larger time": f"{token / max(computing, reading):.2f}x",
    }


def main():
    parser = report.parser(__doc__)
    parser.add_argument("pairs", nargs="+")
    arguments = parser.parse_args()
    bitmill.set_num_threads(THREADS)
    pairs = [pair.rsplit("=", 1) for pair in arguments.pairs]
    all_peaks = [peaks(*pair) for pair in pairs]  # First, since a child's peak starts from its parent's.
    rows = (describe(*pair, peak) for pair, peak in zip(pairs, all_peaks, strict=True))
    report.deliver("offload", rows, "llvmlite", arguments.write)


if __name__ == "__main__":
    main()
