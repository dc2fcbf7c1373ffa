"""Speculative decoding beside llama.cpp's and ik_llama.cpp's, through each program's server, on the same files.

python benchmarks/speculative_peers.py [--write] --peer LLAMA_SERVER [--ik LLAMA_SERVER] FILE.gguf DRAFT.gguf

Each peer tries several lengths of draft on the first prompt, and its best counts. Every request has a new
server, since one that has seen an answer would draft it from memory. The speeds are the servers' own, of decode.
"""

import json
import sys
import urllib.request
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import report
from engine import request_for
from server import started
from speculative import ANSWER, EDITS, NEW_CODE

import bitmill
from bitmill.cli.bench.timing import wait_for_quiet

WITH_TIMINGS = {"stream": True, "stream_options": {"include_usage": True}, "return_progress": True}
LENGTHS = (3, 7, 15)
LEAST_PROBABILITY = 0.5
N_GRAMS = (3, 6)


def speed(command, prompt):
    body = {"prompt": prompt, "max_tokens": ANSWER, "temperature": 0} | WITH_TIMINGS
    with started(*command) as port:
        url = f"http://127.0.0.1:{port}/v1/completions"
        request = urllib.request.Request(url, json.dumps(body).encode(), {"content-type": "application/json"})
        wait_for_quiet()
        with urllib.request.urlopen(request, timeout=600) as response:
            *_, last = (line for line in response if b'"timings"' in line)
    return json.loads(last.removeprefix(b"data: "))["timings"]["predicted_per_second"]


def commands_of(arguments, draft):
    """For each peer, those to choose from. Without a `draft`, they draft from the prompt."""
    if draft:
        model = ["-md", draft, "--spec-type"]
        stock = [
            [*model, "draft-simple", "--spec-draft-n-max", n, "--spec-draft-p-min", LEAST_PROBABILITY] for n in LENGTHS
        ]
        fork = [[*model, f"draft:n_max={n},p_min={LEAST_PROBABILITY}"] for n in LENGTHS]
    else:
        sizes = list(product(N_GRAMS, LENGTHS[1:]))
        size = "--spec-ngram-simple-size"
        stock = [["--spec-type", "ngram-simple", f"{size}-n", n, f"{size}-m", m] for n, m in sizes]
        fork = [["--spec-type", f"ngram-simple:n_max={m},ngram_size_n={n},ngram_size_m={m}"] for n, m in sizes]
    common = ["-m", arguments.file, "-c", 2048, "-np", 1]
    peers = {"llama.cpp": [[arguments.peer, *common, *flags] for flags in stock]}
    return peers | ({"ik": [[arguments.ik, *common, "-rtr", *flags] for flags in fork]} if arguments.ik else {})


def compare(arguments, task, prompts, draft):
    ours = [sys.executable, "-m", "bitmill", "serve", arguments.file, *(["--draft", draft] if draft else [])]
    speed(ours, prompts[0])  # It compiles its kernels.
    trial = partial(speed, prompt=prompts[0])
    peers = {name: max(commands, key=trial) for name, commands in commands_of(arguments, draft).items()}
    samples = [[speed(command, prompt) for command in (ours, *peers.values())] for prompt in prompts]
    own, *theirs = 1 / np.mean(1 / np.array(samples), axis=0)
    best, peer = max(zip(theirs, peers, strict=True))
    return {
        "File": Path(arguments.file).stem,
        "Draft": Path(draft).stem if draft else "The prompt",
        "Answer": task,
        "Tokens/s": f"{own:.0f} against {best:.0f} ({peer})",
        "Speed-up": f"{own / best:.2f}x",
    }


def main():
    arguments = report.arguments_with_peers(__doc__, "file", "draft")
    model = bitmill.load(arguments.file)
    new, edits = ([request_for(model, prompt, {}).tokens for prompt in own] for own in (NEW_CODE, EDITS))
    tasks = (("New code", new, arguments.draft), ("Editing code", edits, None))
    rows = (compare(arguments, *task) for task in tasks)
    report.deliver("speculative peers", rows, "llama-cpp-python", arguments.write)


if __name__ == "__main__":
    main()
