"""Quality against size, for `bitmill quantize` and for llama.cpp and ik_llama.cpp with an importance matrix.

python benchmarks/sizes.py [--write] --tools DIR [--ik-tools DIR] --work DIR CALIBRATION TEST MODEL=F16.gguf ...

The tools are llama-imatrix, llama-quantize and llama-perplexity. Models and results are kept in --work, so a run that
was stopped goes on where it was.
"""

import functools
import json
import pickle
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import report

import bitmill
from bitmill.base.progress import silently
from bitmill.checkpoints.opening import open_checkpoint
from bitmill.engine.evaluation import comparison
from bitmill.engine.evaluation.divergence import Divergence
from bitmill.engine.evaluation.perplexity import perplexity

WINDOWS = 16
CALIBRATION_WINDOWS = 32
SUMS = 60
# Most types need rows of 256, so the peers give a narrower model others in their place.
PEER_TYPES = {
    "mixture": {"llama.cpp": "IQ2_XXS IQ2_S Q2_K IQ3_XXS Q4_K_M", "ik_llama.cpp": "IQ1_KT IQ2_KT IQ2_KL IQ4_KS"},
    "dense": {"llama.cpp": "Q4_K_M"},
}
BUDGETS = {"mixture": {"quick": [3.0], "thorough": [2.5]}, "dense": {}}


def output_of(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=True)
    return done.stdout + done.stderr


def sums():
    """Questions of two steps, with their answers. Nothing that quantizes a model sees one like them."""
    rng = random.Random(0)
    for index in range(SUMS):
        a, b, c = rng.randint(12, 89), rng.randint(3, 9), rng.randint(11, 35)
        yield [
            (f"A shop has {b} crates with {a} jars in each. It sells {c} jars. How many jars are left?", a * b - c),
            (
                f"Mia has {a + 40} stamps. She gives away {c}, then buys {a}. How many does she have now?",
                2 * a + 40 - c,
            ),
            (f"Leo earns ${a} a day for {b} days, and gets a bonus of ${c}. How much does he get in all?", a * b + c),
            (f"Divide {a * b} by {b}, and then add {c}. What is the result?", a + c),
            (f"Add {a} and {c}, and then multiply the sum by {b}. What is the result?", (a + c) * b),
            (f"A rope is {a + 80} m long. I cut off {c} m, and then {b} m more. How long is it now?", a + 80 - c - b),
        ][index % 6]


def sums_right(model):
    questions, answers = zip(*sums(), strict=True)
    chats = [f"{question} Work it out in steps, and end with the answer." for question in questions]
    texts = [each.text for each in model.complete_many(chats, max_tokens=256, temperature=0)]
    last_lines = (re.findall(r"[^\n]*\d[^\n]*", text)[-1:] or [""] for text in texts)
    return sum(str(answer) in re.findall(r"\d+", line) for (line,), answer in zip(last_lines, answers, strict=True))


@functools.cache
def reference_of(name, work):
    """The float model's answers and logits, as `bitmill compare` has them, kept for all the contenders."""
    if not (file := work / f"{name.rpartition('/')[2]}.pickle").exists():
        model = bitmill.load(name, bits=16, draft=None)
        passages = comparison.answers_of(model, model.loaded.context)
        file.write_bytes(pickle.dumps((passages, [logits_of(model, passage) for passage in passages])))
    return pickle.loads(file.read_bytes())


def logits_of(model, passage):
    return np.concatenate(list(comparison.logits_of(model, passage)))


def scores(arguments, name, path):
    passages, exact = reference_of(name, arguments.work)
    model = bitmill.load(path, draft=None)
    chat = Divergence.of(passages, zip(exact, (logits_of(model, passage) for passage in passages), strict=True))
    text = arguments.test.read_text(encoding="utf-8")
    return {
        "MB": f"{sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path])) / 1e6:.0f}",
        "WikiText-2": f"{perplexity(model, text, WINDOWS, silently)[0]:.2f}",
        "KL on chat": f"{chat.mean:.3f}",
        "Same top token": f"{chat.same_top_token:.0%}",
        f"Sums right, of {SUMS}": str(sums_right(model)),
    }


def peer_point(arguments, name, floats, peer, kind):
    tools = arguments.tools if peer == "llama.cpp" else arguments.ik_tools
    matrix = arguments.work / f"{floats.stem}-imatrix.dat"  # The form that both read.
    settings = ("-c", 512, "-t", bitmill.get_num_threads())
    if not matrix.exists():
        reading = ("-f", arguments.calibration, "--chunks", CALIBRATION_WINDOWS, "--no-ppl", "--output-format", "dat")
        output_of(arguments.tools / "llama-imatrix", "-m", floats, "-o", matrix, *reading, *settings)
    if not (file := arguments.work / f"{floats.stem}-{kind}.gguf").exists():
        output_of(tools / "llama-quantize", "--imatrix", matrix, floats, file, kind, bitmill.get_num_threads())
    if peer == "llama.cpp":
        return scores(arguments, name, file)
    # bitmill does not read ik_llama.cpp's own types.
    scored = output_of(tools / "llama-perplexity", "-m", file, "-f", arguments.test, "--chunks", WINDOWS, *settings)
    perplexity = float(re.search(r"= ([\d.]+) \+/-", scored)[1])
    return {"MB": f"{file.stat().st_size / 1e6:.0f}", "WikiText-2": f"{perplexity:.2f}"}


def our_point(arguments, name, folder, flags):
    if not folder.exists():
        output_of(sys.executable, "-m", "bitmill", "quantize", name, "-o", folder, *flags)
    return scores(arguments, name, folder)


def rows_of(arguments, name, floats):
    shape = "mixture" if "0.router" in open_checkpoint(floats).tensors else "dense"
    ours = {"default": [], "8 bits": ["--bits", 8]}
    for effort, budgets in BUDGETS[shape].items():
        flags = ["--calibration", arguments.calibration, "--effort", effort, "--bits-per-weight"]
        ours |= {f"{budget} bits, {effort}": [*flags, budget] for budget in budgets}
    measures = {
        ("bitmill", setting): functools.partial(
            our_point, arguments, name, arguments.work / f"{floats.stem} {setting}", flags
        )
        for setting, flags in ours.items()
    }
    for peer, kinds in PEER_TYPES[shape].items():
        for kind in kinds.split() if peer == "llama.cpp" or arguments.ik_tools else ():
            measures[peer, kind] = functools.partial(peer_point, arguments, name, floats, peer, kind)
    for (quantizer, setting), measure in measures.items():
        if not (file := arguments.work / f"{floats.stem} {quantizer} {setting}.json").exists():
            file.write_text(json.dumps(measure()))
        label = {"Model": name.rpartition("/")[2], "Quantizer": quantizer, "Setting": setting}
        yield label | json.loads(file.read_text())


def main():
    parser = report.parser(__doc__)
    for name in ("calibration", "test"):
        parser.add_argument(name, type=Path)
    for name in ("--tools", "--ik-tools", "--work"):
        parser.add_argument(name, type=Path, required=name != "--ik-tools")
    parser.add_argument("pairs", nargs="+")
    arguments = parser.parse_args()
    arguments.work.mkdir(exist_ok=True)
    pairs = (pair.rpartition("=") for pair in arguments.pairs)
    rows = (row for name, _, floats in pairs for row in rows_of(arguments, name, Path(floats)))
    report.deliver("sizes", rows, "llama-cpp-python", arguments.write)


if __name__ == "__main__":
    main()
