"""Perplexity against size, for `bitmill quantize` and for llama.cpp and ik_llama.cpp with an importance matrix.

python benchmarks/sizes.py [--write] --tools DIR --ik-tools DIR --work DIR CALIBRATION TEST GERMAN MODEL=F16.gguf ...

The tools are llama-imatrix, llama-quantize and llama-perplexity. Results are kept in --work, so a run that was
stopped goes on where it was.
"""

import argparse
import contextlib
import inspect
import json
import re
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import report

import bitmill
from bitmill.checkpoints.opening import open_checkpoint

WINDOWS = {"WikiText-2": 16, "Python source": 4, "German": 8}
CALIBRATION_WINDOWS = 32
# Most types need rows of 256, so the peers give a narrower model others in their place.
PEER_TYPES = {
    "wide": {"llama.cpp": "IQ2_XXS IQ2_S Q2_K IQ3_XXS Q4_K_M", "ik_llama.cpp": "IQ1_KT IQ2_KT IQ2_KL IQ4_KS"},
    "narrow": {"llama.cpp": "Q2_K Q4_0 Q4_K_M"},
}
BUDGETS = {"wide": {"quick": [2.2, 2.5, 3.0, 4.5], "thorough": [2.5]}, "narrow": {"quick": [4.0]}}


def output_of(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=True)
    return done.stdout + done.stderr


def peer_point(arguments, floats, peer, kind):
    tools = arguments.tools if peer == "llama.cpp" else arguments.ik_tools
    matrix = arguments.work / f"{floats.stem}-imatrix.dat"  # The form that both read.
    file = arguments.work / "quantized.gguf"
    settings = ("-c", 512, "-t", psutil.cpu_count(logical=False))
    if not matrix.exists():
        reading = ("-f", arguments.calibration, "--chunks", CALIBRATION_WINDOWS, "--no-ppl", "--output-format", "dat")
        output_of(arguments.tools / "llama-imatrix", "-m", floats, "-o", matrix, *reading, *settings)
    output_of(tools / "llama-quantize", "--imatrix", matrix, floats, file, kind)
    point = {"bytes": file.stat().st_size}
    for name, windows in WINDOWS.items():
        reading = ("-m", file, "-f", arguments.texts[name], "--chunks", windows, *settings)
        point[name] = float(re.search(r"= ([\d.]+) \+/-", output_of(tools / "llama-perplexity", *reading))[1])
    return point


def our_point(arguments, model, folder, flags):
    command = [sys.executable, "-m", "bitmill"]
    start = time.perf_counter()
    peak = 0
    quantizing = psutil.Popen([*command, "quantize", model, "-o", folder, "--overwrite", *map(str, flags)])
    while quantizing.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, quantizing.memory_info().rss)
        time.sleep(0.05)
    assert quantizing.returncode == 0
    point = {"seconds": time.perf_counter() - start, "threads": bitmill.get_num_threads(), "memory": peak}
    point["bytes"] = sum(file.stat().st_size for file in folder.iterdir())
    for name, windows in WINDOWS.items():
        scored = output_of(*command, "perplexity", folder, arguments.texts[name], "--windows", windows, "--json")
        point[name] = json.JSONDecoder().raw_decode(scored)[0]["perplexity"]
    return point


def remembered(work, name, measure):
    if not (file := work / f"{name}.json").exists():
        file.write_text(json.dumps(measure()))
        print(name, file.read_text(), flush=True)
    return json.loads(file.read_text())


def rows_of(arguments, model, floats):
    shape = "narrow" if open_checkpoint(floats).config.get("hidden_size", int) % 256 else "wide"
    ours = {"default": []}
    for effort, budgets in BUDGETS[shape].items():
        flags = ["--calibration", arguments.calibration, "--effort", effort, "--bits-per-weight"]
        ours |= {f"{budget} bits, {effort}": [*flags, budget] for budget in budgets}
    measures = {
        ("bitmill", setting): partial(our_point, arguments, model, arguments.work / "quantized", flags)
        for setting, flags in ours.items()
    }
    for peer, kinds in PEER_TYPES[shape].items():
        measures |= {(peer, kind): partial(peer_point, arguments, floats, peer, kind) for kind in kinds.split()}
    for (quantizer, setting), measure in measures.items():
        point = remembered(arguments.work, f"{floats.stem} {quantizer} {setting}", measure)
        yield {
            "Model": model.rpartition("/")[2],
            "Quantizer": quantizer,
            "Setting": setting,
            "MB": f"{point['bytes'] / 1e6:.0f}",
            **{name: f"{point[name]:.2f}" for name in WINDOWS},
            "Minutes (threads)": f"{point['seconds'] / 60:.1f} ({point['threads']})" if "seconds" in point else "",
            "Peak memory, GB": f"{point['memory'] / 1e9:.1f}" if "memory" in point else "",
        }


def main():
    parser = report.parser(__doc__)
    for name in ("calibration", "test", "german"):
        parser.add_argument(name, type=Path)
    for name in ("--tools", "--ik-tools", "--work"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("pairs", nargs="+")
    arguments = parser.parse_args()
    arguments.work.mkdir(exist_ok=True)
    (code := arguments.work / "code.txt").write_text(inspect.getsource(argparse), encoding="utf-8")
    arguments.texts = dict(zip(WINDOWS, (arguments.test, code, arguments.german), strict=True))
    pairs = (pair.rpartition("=") for pair in arguments.pairs)
    rows = (row for model, _, floats in pairs for row in rows_of(arguments, model, Path(floats)))
    report.deliver("sizes", rows, "llama-cpp-python", arguments.write)


if __name__ == "__main__":
    main()
