"""A mixture that is larger than the free memory, beside llama.cpp and ik_llama.cpp, which page it in. Linux only.

python benchmarks/offload_peers.py [--write] --peer LLAMA_BENCH [--ik LLAMA_BENCH] FILE.gguf GB

While it runs, it fills all but GB of the machine's memory, and some more for the programs themselves. All decode
random tokens, as llama-bench does. The peers do not repack, which would need the whole model in memory.
"""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import report
from engine import THREADS

ANSWER = 32
ROUNDS = 3
PROGRAM_GB = 0.5
OURS = f"""
import sys, time, numpy, bitmill
from bitmill.engine.batch import ScheduledTokens
decoder = bitmill.load(sys.argv[1], memory_gb=float(sys.argv[2]), draft=None).loaded.decoder
for ids in numpy.random.default_rng(0).integers(100, 30000, (2, {ANSWER})).tolist():
    sequence, start = decoder.sequence(), time.perf_counter()
    for id in ids:
        decoder.step([ScheduledTokens(sequence, [id])])
print({ANSWER} / (time.perf_counter() - start))
"""


def ours(file, gigabytes):
    environment = os.environ | {"BITMILL_NUM_THREADS": str(THREADS)}
    return float(
        subprocess.check_output([sys.executable, "-W", "ignore", "-c", OURS, file, gigabytes], env=environment)
    )


def theirs(program, file, *flags):
    """Like ours, it is the second of two answers that counts."""
    command = [program, "-m", file, "-t", THREADS, "-p", 0, "-n", ANSWER, "-r", 2, "-o", "json", *flags]
    printed = subprocess.run(list(map(str, command)), capture_output=True, check=True, text=True).stdout
    return json.loads(printed[printed.index("[\n") :])[0]["samples_ts"][-1]


def compare(arguments):
    file = arguments.file
    own = partial(ours, file, arguments.gigabytes)
    peers = {"llama.cpp": partial(theirs, arguments.peer, file, "--repack", 0)}
    peers |= {"ik": partial(theirs, arguments.ik, file)} if arguments.ik else {}
    own()  # It packs the model.
    os.sync()
    free = float(arguments.gigabytes) + PROGRAM_GB
    ballast = np.ones(int(psutil.virtual_memory().available - free * 1e9), np.uint8)
    speed, *others = np.median([[run() for run in (own, *peers.values())] for _ in range(ROUNDS)], axis=0)
    del ballast
    best, peer = max(zip(others, peers, strict=True))
    yield {
        "File": Path(file).stem,
        "GB": f"{Path(file).stat().st_size / 1e9:.1f}",
        "Free memory, GB": f"{free:g}",
        "Tokens/s": f"{speed:.1f} against {best:.1f} ({peer})",
        "Speed-up": f"{speed / best:.2f}x",
    }


def main():
    arguments = report.arguments_with_peers(__doc__, "file", "gigabytes")
    report.deliver("offload peers", compare(arguments), "llama-cpp-python", arguments.write)


if __name__ == "__main__":
    main()
