"""From a new process to a model's first token, beside llama.cpp. Needs llama-cpp-python.

python benchmarks/start.py [--write] MODEL=FILE.gguf ... FILE.gguf ...

The pairs are as in model.py. Files are in the page cache, and bitmill's own caches are filled.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import report

ROUNDS = 5
OURS = "import bitmill, sys; print(repr(bitmill.load(sys.argv[1]).generate('Hello', raw=True, max_tokens=1)))"
THEIRS = "import llama_cpp, sys; print(llama_cpp.Llama(sys.argv[1], verbose=False)('Hello', max_tokens=1)['object'])"


def start(program, model):
    """Seconds to the first line of output, and the peak of resident memory in MB."""
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, "-u", "-c", program, model], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        return time.perf_counter() - began, os.wait4(process.pid, 0)[2].ru_maxrss * 1024 / 1e6


def compare(model, file):
    _, *samples = ([start(OURS, model or file), start(THEIRS, file)] for _ in range(1 + ROUNDS))
    ours, theirs = np.median(samples, axis=0)
    return {
        "bitmill runs": "its default" if model else "the same file",
        "llama.cpp runs": f"{Path(file).stem}, {Path(file).stat().st_size / 1e6:.0f} MB",
        "Seconds": f"{ours[0]:.1f} against {theirs[0]:.1f}",
        "Peak memory, MB": f"{ours[1]:.0f} against {theirs[1]:.0f}",
    }


def main():
    parser = report.parser(__doc__)
    parser.add_argument("pairs", nargs="+")
    arguments = parser.parse_args()
    rows = (compare(*pair.rpartition("=")[::2]) for pair in arguments.pairs)
    report.deliver("start", rows, "llama-cpp-python", arguments.write)


if __name__ == "__main__":
    main()
