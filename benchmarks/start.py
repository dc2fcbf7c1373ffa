"""From a new process to a model's first token, beside llama.cpp. Needs llama-cpp-python.

python benchmarks/start.py [--write] MODEL=FILE.gguf ... FILE.gguf ...

The pairs are as in model.py. The models' files are in the page cache.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import report

ROUNDS = 5
COLD_ROUNDS = 3
OURS = "import bitmill, sys; print(repr(bitmill.load(sys.argv[1]).generate('Hello', raw=True, max_tokens=1)))"
THEIRS = "import llama_cpp, sys; print(llama_cpp.Llama(sys.argv[1], verbose=False)('Hello', max_tokens=1)['object'])"
NUMPY = "import numpy; print(1)"


def start(program, *arguments):
    """Seconds to the first line of output, and the peak of resident memory in MB."""
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, "-u", "-c", program, *arguments], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        return time.perf_counter() - began, os.wait4(process.pid, 0)[2].ru_maxrss * 1024 / 1e6


def medians(model, file, rounds, removed=None):
    def turn():
        if removed:
            shutil.rmtree(removed, ignore_errors=True)
        os.sync()  # Or the last turn's cache entry would be written out during this one.
        return start(OURS, model or file), start(THEIRS, file), start(NUMPY)

    return np.median([turn() for _ in range(rounds)], axis=0)


def compare(model, file, cache):
    first, _, _ = medians(model, file, COLD_ROUNDS, removed=cache)
    unseen, _, _ = medians(model, file, COLD_ROUNDS, removed=cache / "models")
    warm, theirs, numpy = medians(model, file, ROUNDS)
    return {
        "File": Path(file).stem + (", beside our default" if model else ""),
        "No cache, s": f"{first[0]:.1f}",
        "Only kernels cached, s": f"{unseen[0]:.2f}",
        "Warm, s": f"{warm[0]:.2f}",
        "llama.cpp, s": f"{theirs[0]:.2f}",
        "Importing NumPy, s": f"{numpy[0]:.3f}",
        "Peak memory when warm, MB": f"{warm[1]:.0f} against {theirs[1]:.0f}",
    }


def main():
    parser = report.parser(__doc__)
    parser.add_argument("pairs", nargs="+")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["BITMILL_CACHE_DIR"] = str(cache := Path(folder, "cache"))
        rows = (compare(*pair.rpartition("=")[::2], cache) for pair in arguments.pairs)
        report.deliver("start", rows, "llama-cpp-python", arguments.write)


if __name__ == "__main__":
    main()
