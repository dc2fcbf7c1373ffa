"""Whole models beside llama.cpp and ik_llama.cpp. Needs llama-cpp-python, built natively.

python benchmarks/model.py [--write] [--ik LLAMA_BENCH] [--depth N] MODEL=FILE.gguf ... FILE.gguf ...

With MODEL=FILE, bitmill runs MODEL, by its default recipe if it is in floats, and the peers run FILE.
Else all run FILE.
"""

import itertools
import json
import os
import subprocess
import time
from pathlib import Path

import limits
import llama_cpp
import numpy as np
import report

import bitmill
from bitmill.checkpoints.opening import find_checkpoint
from bitmill.cli.bench.timing import wait_for_quiet
from bitmill.engine.batch import ScheduledTokens
from bitmill.graph.operations import Experts, MatMul

PROMPT = 256
ANSWER = 32
DEEPEST = 4096
ROUNDS = 5
IDS = np.random.default_rng(0).integers(100, 16000, DEEPEST + PROMPT).tolist()


class InProcess:
    def seconds_per_token(self, depth):
        """Of prefill, and of decode."""
        wait_for_quiet()
        start = time.perf_counter()
        self.feed(depth, depth + PROMPT)
        middle = time.perf_counter()
        for position in range(depth, depth + ANSWER):
            self.feed(position, position + 1)
        return (middle - start) / PROMPT, (time.perf_counter() - middle) / ANSWER


class Ours(InProcess):
    name = "bitmill"

    def __init__(self, decoder, depth):
        self._decoder = decoder
        self._start = decoder.sequence()
        decoder.step([ScheduledTokens(self._start, IDS[:depth], outputs=0)])

    def feed(self, start, stop):
        if start == len(self._start.ids):  # A sliding layer could not be rewound so far.
            self._sequence = self._start.fork()
        self._decoder.step([ScheduledTokens(self._sequence, IDS[start:stop])])


class LlamaCpp(InProcess):
    name = "llama.cpp"

    def __init__(self, file, threads, flash_attention, depth):
        settings = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": flash_attention}
        self._model = llama_cpp.Llama(file, n_ctx=depth + PROMPT, verbose=False, **settings)
        self.feed(0, max(depth, 8))

    def feed(self, start, stop):
        self._model.n_tokens = start
        self._model.eval(IDS[start:stop])


class Ik:
    """Each turn is a run of its llama-bench, which loads, repacks and warms up before it starts its own clock."""

    name = "ik"

    def __init__(self, program, file, threads, flash_attention, repacks):
        settings = {"-m": file, "-t": threads, "-fa": flash_attention, "-rtr": repacks, "-r": 1, "-o": "json"}
        self._command = [program, *(str(word) for setting in settings.items() for word in setting)]

    def seconds_per_token(self, depth):
        """It cannot time a prompt at a depth."""
        tests = ["-p", 0, "-n", 0, "-gp", f"{depth},{ANSWER}"] if depth else ["-p", PROMPT, "-n", ANSWER]
        wait_for_quiet()
        printed = subprocess.run([*self._command, *map(str, tests)], capture_output=True, check=True, text=True).stdout
        seconds = [1 / test["avg_ts"] for test in json.loads(printed[printed.index("[\n") :])]
        return [np.inf, *seconds] if depth else seconds


class Limit(InProcess):
    """One token only reads its weights, and a prompt only does its int8 products. Attention is left out."""

    def __init__(self, decoder):
        graph = decoder.graph
        packed = decoder.weights
        used = [(packed.matrices[operation.weights], 1) for operation in graph.all_of(MatMul)]
        for operation in graph.all_of(Experts):
            mixture, k = packed.mixtures[operation.stem], operation.routing.k
            for stacks in (mixture.gate, mixture.up, mixture.down):  # One of all the experts, or one for each.
                used += [(stack, min(len(stack), k)) for stack in stacks[:k]]
        weights = sum(count * s.outputs * s.inputs for s, count in used if s.outputs != graph.vocabulary)
        self._read = limits.reader([array[:count] for s, count in used for array in (s.codes, *s.block_parameters)])
        self._multiply = limits.multiplier(PROMPT * weights)

    def feed(self, start, stop):
        (self._read if stop - start == 1 else self._multiply)()


def contenders(peers, depth):
    """After one turn each, the two fastest in prefill and the fastest in decode."""
    prefill, decode = np.argsort([peer.seconds_per_token(depth) for peer in peers], axis=0).T
    return [peers[index] for index in sorted({*prefill[:2], decode[0]})]


def compare(model, file, ik, depth, threads_tried):
    decoder = bitmill.load(model or file).loaded.decoder
    os.sync()  # Or a new cache entry would be written out while the clocks run.
    own = f"{decoder.weights.bits_per_weight:.1f} bits" if model and find_checkpoint(model).is_quantized else "default"
    for threads in (2,) if model or depth else threads_tried:
        bitmill.set_num_threads(threads)
        peers = [LlamaCpp(file, threads, flash_attention, depth) for flash_attention in (False, True)]
        peers += [Ik(ik, file, threads, *switches) for switches in itertools.product((0, 1), repeat=2) if ik]
        peers = contenders(peers, depth)
        engines = [Ours(decoder, depth), Limit(decoder), *peers]
        samples = [[engine.seconds_per_token(depth) for engine in engines] for _ in range(ROUNDS)]
        ours, limit, *theirs = np.median(samples, axis=0)
        row = {"File": Path(file).stem + (f", beside our {own}" if model else ""), "Threads": threads}
        for phase, (name, bound) in enumerate((("Prefill", "int8"), ("Decode", "read"))):
            mine = ours[phase]
            best, peer = min((times[phase], peer.name) for times, peer in zip(theirs, peers, strict=True))
            row |= {
                f"{name}, tokens/s": f"{1 / mine:.0f} against {1 / best:.0f} ({peer})",
                f"{name} speed-up": f"{best / mine:.2f}x",
                f"Of {bound} limit": f"{limit[phase] / mine:.0%}",
            }
        yield row


def main():
    parser = report.parser(__doc__)
    parser.add_argument("pairs", nargs="+")
    parser.add_argument("--ik", help="the path of ik_llama.cpp's llama-bench")
    parser.add_argument("--depth", type=int, default=0, choices=range(0, DEEPEST + 1, 512))
    parser.add_argument("--threads", type=int, action="append", help="repeatable; 1 and 2 by default")
    parser.add_argument("--table", help="the table to write, if not the usual one")
    arguments = parser.parse_args()
    settings = (arguments.ik, arguments.depth, arguments.threads or (1, 2))
    rows = (row for pair in arguments.pairs for row in compare(*pair.rpartition("=")[::2], *settings))
    table = arguments.table or ("model deep" if arguments.depth else "model")
    report.deliver(table, rows, "llama-cpp-python", arguments.write)


if __name__ == "__main__":
    main()
