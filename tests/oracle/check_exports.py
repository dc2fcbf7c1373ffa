"""Runs each family's GGUF export in stock llama.cpp, and compares its logits with bitmill's on the same file.

It needs llama-cpp-python, which takes minutes to build, and so is run by hand: python tests/oracle/check_exports.py
"""

import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import llama_cpp
import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "helpers"))

from exporting import EXPORTED, exportable
from families import IDS
from support import error

import bitmill

TOLERANCE = 0.003  # llama.cpp looks GELU up in a table of float16, and our KV cache has 16 bits.


def with_a_merge(folder):
    """llama.cpp refuses a tokenizer that has none."""
    description = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = description["model"]["vocab"]
    first, second = list(vocabulary)[:2]
    vocabulary[first + first] = vocabulary.pop(second)
    description["model"]["merges"] = [[first, first]]
    (folder / "tokenizer.json").write_text(json.dumps(description))
    return folder


def with_whole_yarn_bounds(folder):
    """llama.cpp rounds them for every model. gpt-oss itself does not, which changes its logits by about 1%."""
    (file := folder / "config.json").write_text(file.read_text().replace('"truncate": false', '"truncate": true'))
    return folder


def in_floats(path):
    """llama.cpp itself widens the weights, so that it does not round activations, whose noise would hide a fault."""
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = llama_cpp.LLAMA_FTYPE_ALL_F32
    settings.allow_requantize = True
    wide = path.with_stem("wide")
    assert not llama_cpp.llama_model_quantize(bytes(path), bytes(wide), settings)
    return str(wide)


def difference(case, folder):
    source = with_whole_yarn_bounds(with_a_merge(exportable(folder / "source", case)))
    with warnings.catch_warnings(action="ignore"):
        bitmill.quantize_model(source, path := folder / "a.gguf", bits=8)
    ours = bitmill.load(path, kernel="float")
    ids = IDS[: min(100, ours.loaded.context)].tolist()
    threads = {"n_threads": 1, "n_threads_batch": 1}
    theirs = llama_cpp.Llama(in_floats(path), n_ctx=128, logits_all=True, type_k=0, type_v=0, **threads)
    theirs.eval(ids)
    errors = list(map(error, theirs.scores[: len(ids)], ours.logits(ids)))
    return np.median(errors[len(ids) // 2 :])  # Past any window. A token that changes experts is far off.


if __name__ == "__main__" and sys.argv[1:]:
    with tempfile.TemporaryDirectory() as temporary:
        print(difference(sys.argv[1], Path(temporary)))
elif __name__ == "__main__":
    failures = 0
    for case in EXPORTED:  # Each has a process, because llama.cpp aborts on some faults.
        done = subprocess.run([sys.executable, __file__, case], capture_output=True, text=True, errors="replace")
        errors = [line for line in done.stderr.splitlines() if "error" in line.lower() or "ASSERT" in line]
        print(case, done.stdout.strip() or errors[:2], flush=True)
        failures += bool(done.returncode) or float(done.stdout) > TOLERANCE
    sys.exit(failures)
