"""Perplexity beside llama.cpp, on the same windows of text. Needs llama-cpp-python.

python benchmarks/quality.py [--write] TEXT MODEL=FILE.gguf ... FILE.gguf ...

The pairs are as in model.py.
"""

from pathlib import Path

import llama_cpp
import numpy as np
import report

import bitmill
from bitmill.base.progress import silently
from bitmill.engine.evaluation.perplexity import WINDOW, perplexity

WINDOWS_FOR_A_RECIPE = 16
WINDOWS_FOR_ONE_FILE = 4


def theirs(file, text, windows):
    """llama.cpp's perplexity, and its token ids."""
    model = llama_cpp.Llama(file, n_ctx=WINDOW, logits_all=True, n_threads=1, n_threads_batch=1, verbose=False)
    ids = model.tokenize(text.encode())
    start = model.tokenize(b"")
    losses = []
    for first in range(0, windows * WINDOW, WINDOW):
        window = start + ids[first + len(start) : first + WINDOW]
        model.reset()
        model.eval(window)
        logits = model.scores[WINDOW // 2 : -1].astype(float)
        losses.append(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), window[WINDOW // 2 + 1 :]])
    return np.exp(np.mean(losses)), ids


def compare(text, name, file, windows=None):
    model = bitmill.load(name or file)
    windows = windows or (WINDOWS_FOR_A_RECIPE if name else WINDOWS_FOR_ONE_FILE)
    ours, _ = perplexity(model, text, windows, silently)
    peers, ids = theirs(file, text, windows)
    return {
        "bitmill runs": f"its default, {bitmill.load(name).loaded.decoder.weights.nbytes / 1e6:.0f} MB"
        if name
        else "the same file",
        "llama.cpp runs": f"{Path(file).stem}, {Path(file).stat().st_size / 1e6:.0f} MB",
        "Windows": windows,
        "bitmill": f"{ours:.2f}",
        "llama.cpp": f"{peers:.2f}",
        "Difference": f"{ours / peers - 1:+.1%}",
        "Same token ids": "yes" if model.encode(text) == ids else "no",
    }


def main():
    parser = report.parser(__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("pairs", nargs="+")
    parser.add_argument("--windows", type=int)
    parser.add_argument("--table", default="quality", help="the manual's table to write")
    arguments = parser.parse_args()
    text = arguments.text.read_text(encoding="utf-8")[:200_000]
    rows = (compare(text, *pair.rpartition("=")[::2], arguments.windows) for pair in arguments.pairs)
    report.deliver(arguments.table, rows, "llama-cpp-python", arguments.write)


if __name__ == "__main__":
    main()
