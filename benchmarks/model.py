"""Whole models beside llama.cpp. Needs llama-cpp-python, built natively.

python benchmarks/model.py [--write] MODEL=FILE.gguf ... FILE.gguf ...

With MODEL=FILE, bitmill runs MODEL by its default recipe and llama.cpp runs FILE. Else both run FILE.
"""

import time
from pathlib import Path

import limits
import llama_cpp
import numpy as np
import report

import bitmill
from bitmill.engine.batch import Feed
from bitmill.engine.loading import load_decoder
from bitmill.graph.operations import Experts
from bitmill.measure.timing import wait_for_quiet

PROMPT = 256
ANSWER = 32
DEEP = 2048
ROUNDS = 5
IDS = np.random.default_rng(0).integers(100, 30000, DEEP + PROMPT).tolist()


class Ours:
    def __init__(self, decoder):
        self._decoder = decoder
        self._sequence = decoder.sequence()
        self._at_depth = {0: decoder.sequence()}

    def feed(self, start, stop):
        if start in self._at_depth:  # A sliding layer could not be rewound so far.
            self._sequence = self._at_depth[start].fork()
        self._decoder.step([Feed(self._sequence, IDS[start:stop])])
        if stop == DEEP:
            self._at_depth[stop] = self._sequence.fork()


class Theirs:
    def __init__(self, file, threads, flash_attention):
        settings = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": flash_attention}
        self._model = llama_cpp.Llama(file, n_ctx=len(IDS), verbose=False, **settings)

    def feed(self, start, stop):
        self._model.n_tokens = start
        self._model.eval(IDS[start:stop])


class Limit:
    """One token only reads its weights, and a prompt only does its int8 products. Attention is left out."""

    def __init__(self, decoder):
        graph = decoder.graph
        packed = decoder.weights
        used = [(matrix, 1) for matrix in packed.matrices.values()]
        used += [(stack, each.k) for each in graph.all_of(Experts) for stack in packed.mixtures[each.stem].stacks]
        weights = sum(count * s.outputs * s.inputs for s, count in used if s.outputs != graph.vocabulary)
        self._read = limits.reader([array[:count] for s, count in used for array in (s.codes, *s.block_parameters)])
        self._multiply = limits.multiplier(PROMPT * weights)

    def feed(self, start, stop):
        (self._read if stop - start == 1 else self._multiply)()


def seconds_per_token(engine, depth):
    """Of prefill, and of decode."""
    wait_for_quiet()
    start = time.perf_counter()
    engine.feed(depth, depth + PROMPT)
    middle = time.perf_counter()
    for position in range(depth, depth + ANSWER):
        engine.feed(position, position + 1)
    return (middle - start) / PROMPT, (time.perf_counter() - middle) / ANSWER


def compare(model, file):
    decoder = load_decoder(model or file)
    for threads, depth in ((1, 0), (2, 0), (2, DEEP)) if model else ((2, 0),):
        bitmill.set_num_threads(threads)
        peers = [Theirs(file, threads, flash_attention) for flash_attention in (False, True)]
        engines = [Ours(decoder), Limit(decoder), *peers]
        for engine in engines:
            engine.feed(0, max(depth, 8))
        samples = [[seconds_per_token(engine, depth) for engine in engines] for _ in range(ROUNDS)]
        ours, limit, *theirs = np.median(samples, axis=0)
        row = {
            "bitmill runs": "its default" if model else "the same file",
            "llama.cpp runs": Path(file).stem,
            "Threads": threads,
            "Depth": depth,
        }
        for phase, (name, bound) in enumerate((("Prefill", "int8"), ("Decode", "read"))):
            mine = ours[phase]
            best = min(times[phase] for times in theirs)
            row |= {
                f"{name}, tokens/s": f"{1 / mine:.0f} against {1 / best:.0f}",
                f"{name} speed-up": f"{best / mine:.2f}x",
                f"Of {bound} limit": f"{limit[phase] / mine:.0%}",
            }
        yield row


def main():
    parser = report.parser(__doc__)
    parser.add_argument("pairs", nargs="+")
    arguments = parser.parse_args()
    rows = (row for pair in arguments.pairs for row in compare(*pair.rpartition("=")[::2]))
    report.deliver("model", rows, "llama-cpp-python", arguments.write)


if __name__ == "__main__":
    main()
