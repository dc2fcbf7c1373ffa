"""Whole models beside llama.cpp. Needs llama-cpp-python, built natively.

python benchmarks/model.py [--write] MODEL=FILE.gguf ... FILE.gguf ...

With MODEL=FILE, bitmill runs MODEL by its default recipe and llama.cpp runs FILE. Else both run FILE.
"""

import argparse
import time
from pathlib import Path

import llama_cpp
import numpy as np
import report

import bitmill
from bitmill.cli.timing import wait_for_quiet
from bitmill.llm.kv_cache import KvCache

THREADS, PROMPT, ANSWER, DEEP, ROUNDS = 2, 256, 32, 2048, 5
IDS = np.random.default_rng(0).integers(100, 30000, DEEP + PROMPT).tolist()


class Ours:
    def __init__(self, name):
        bitmill.set_num_threads(THREADS)
        self._decoder = bitmill.load(name)._decoder
        self._cache = KvCache(self._decoder.config)

    def feed(self, start, stop):
        del self._cache.ids[start:]
        self._decoder.next_logits(IDS[start:stop], self._cache)


class Theirs:
    def __init__(self, file, flash_attention):
        threads = {"n_threads": THREADS, "n_threads_batch": THREADS}
        self._model = llama_cpp.Llama(file, n_ctx=len(IDS), flash_attn=flash_attention, verbose=False, **threads)

    def feed(self, start, stop):
        self._model.n_tokens = start
        self._model.eval(IDS[start:stop])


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
    engines = [Ours(model or file), Theirs(file, False), Theirs(file, True)]
    for depth in (0, DEEP) if model else (0,):
        for engine in engines:
            engine.feed(0, max(depth, 8))
        ours, *theirs = np.median([[seconds_per_token(e, depth) for e in engines] for _ in range(ROUNDS)], axis=0)
        row = {
            "bitmill runs": "its default" if model else "the same file",
            "llama.cpp runs": Path(file).stem,
            "Depth": depth,
        }
        for phase, mine, best in zip(("Prefill", "Decode"), ours, np.min(theirs, axis=0), strict=True):
            row |= {
                f"{phase}, tokens/s": f"{1 / mine:.0f} against {1 / best:.0f}",
                f"{phase} speed-up": f"{best / mine:.2f}x",
            }
        print(*row.values(), sep=" | ", flush=True)
        yield row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="+")
    parser.add_argument("--write", action="store_true", help="update the manual")
    arguments = parser.parse_args()
    rows = [row for pair in arguments.pairs for row in compare(*pair.rpartition("=")[::2])]
    if arguments.write:
        report.publish("model", f"{report.table(rows)}\n\n{report.setting('llama-cpp-python')}")


if __name__ == "__main__":
    main()
