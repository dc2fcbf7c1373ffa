"""Perplexity against size, for `bitmill quantize` and for llama.cpp with and without its importance matrix.

python benchmarks/sizes.py [--write] --tools DIR --work DIR CALIBRATION TEST MODEL=F16.gguf ...

--tools holds llama-imatrix, llama-quantize and llama-perplexity. Results are kept in --work, so a run
that was stopped goes on where it was.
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

import matplotlib.pyplot as plt
import psutil
import report

import bitmill
from bitmill.checkpoints.opening import open_checkpoint

WINDOWS = {"text": 16, "code": 4}
CALIBRATION_WINDOWS = 32
# K-quants need rows of 256, so llama.cpp gives a narrower model other types in their place.
PEER_TYPES = {"wide": ["Q2_K", "Q3_K_S", "Q4_K_M"], "narrow": ["Q2_K", "Q4_0", "Q4_K_M"]}
BUDGETS = {"wide": [3.0, 3.5, 4.5], "narrow": [4.0, 5.2]}
MIX_BUDGETS = {"wide": [], "narrow": [4.0]}

FITTED = "bitmill, --no-mix"
BLENDED = "bitmill, blended"
OWN_TEXT = "bitmill, --calibrate"
PLAIN = "bitmill, plain"
PEER_FITTED = "llama.cpp, importance matrix"
PEER_PLAIN = "llama.cpp, plain"
STYLES = {
    FITTED: ("o-", "C0"),
    BLENDED: ("s", "C0"),
    OWN_TEXT: ("D", "C0"),
    PLAIN: ("x", "C0"),
    PEER_FITTED: ("o-", "C1"),
    PEER_PLAIN: ("x:", "C1"),
}


def output_of(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=True)
    return done.stdout + done.stderr


def peer_point(arguments, floats, kind, with_matrix):
    matrix = arguments.work / f"{floats.stem}-imatrix.gguf"
    file = arguments.work / "quantized.gguf"
    threads = psutil.cpu_count(logical=False)
    if with_matrix and not matrix.exists():
        reading = ("-f", arguments.calibration, "-c", 512, "--chunks", CALIBRATION_WINDOWS, "-t", threads, "--no-ppl")
        output_of(arguments.tools / "llama-imatrix", "-m", floats, "-o", matrix, *reading)
    output_of(arguments.tools / "llama-quantize", *(("--imatrix", matrix) * with_matrix), floats, file, kind)
    point = {"bytes": file.stat().st_size}
    for name, windows in WINDOWS.items():
        reading = ("-f", arguments.texts[name], "-c", 512, "--chunks", windows, "-t", threads)
        found = re.search(r"PPL = ([\d.]+)", output_of(arguments.tools / "llama-perplexity", "-m", file, *reading))
        point[name] = float(found[1])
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


def points_of(arguments, model, floats):
    """(series, setting, point) for one model."""
    shape = "narrow" if open_checkpoint(floats).config.get("hidden_size", int) % 256 else "wide"
    calibration = ["--calibration", arguments.calibration]
    ways = [
        (FITTED, BUDGETS, [*calibration, "--no-mix"]),
        (BLENDED, MIX_BUDGETS, calibration),
        (OWN_TEXT, MIX_BUDGETS, ["--calibrate"]),
    ]
    ours = [
        (series, f"{budget} bits", ["--bits-per-weight", budget, *flags])
        for series, budgets, flags in ways
        for budget in budgets[shape]
    ]
    ours += [(PLAIN, "default", [])]
    for series, setting, flags in ours:
        name = f"{floats.stem} {setting} {series}"
        measure = partial(our_point, arguments, model, arguments.work / name, flags)
        yield series, setting, remembered(arguments.work, name, measure)
    for with_matrix in (True, False):
        for kind in PEER_TYPES[shape]:
            measure = partial(peer_point, arguments, floats, kind, with_matrix)
            point = remembered(arguments.work, f"{floats.stem} {kind}{' imatrix' * with_matrix}", measure)
            yield PEER_FITTED if with_matrix else PEER_PLAIN, kind, point


def row(series, setting, point):
    return {
        "Quantizer": series,
        "Setting": setting,
        "MB": f"{point['bytes'] / 1e6:.0f}",
        "WikiText-2": f"{point['text']:.2f}",
        "Python source": f"{point['code']:.2f}",
        "Minutes (threads)": f"{point['seconds'] / 60:.1f} ({point['threads']})" if "seconds" in point else "",
        "Peak memory, GB": f"{point['memory'] / 1e9:.1f}" if "memory" in point else "",
    }


def plot(results):
    figure, panels = plt.subplots(1, len(results), figsize=(5 * len(results), 3.8), squeeze=False, layout="constrained")
    for panel, (model, points) in zip(panels[0], results.items(), strict=True):
        for series, (style, colour) in STYLES.items():
            line = sorted((point["bytes"] / 1e6, point["text"]) for own, _, point in points if own == series)
            panel.plot([x for x, _ in line], [y for _, y in line], style, color=colour, label=series)
        panel.set(title=model.rpartition("/")[2], xlabel="MB", ylabel="Perplexity (lower is better)")
        panel.grid(alpha=0.3)
    panels[0, 0].legend(frameon=False)
    report.save(figure, "sizes.svg")


def main():
    parser = report.parser(__doc__)
    for name in ("calibration", "test"):
        parser.add_argument(name, type=Path)
    for name in ("--tools", "--work"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("pairs", nargs="+")
    arguments = parser.parse_args()
    arguments.work.mkdir(exist_ok=True)
    arguments.texts = {"text": arguments.test, "code": arguments.work / "code.txt"}
    arguments.texts["code"].write_text(inspect.getsource(argparse), encoding="utf-8")
    pairs = (pair.rpartition("=") for pair in arguments.pairs)
    results = {model: list(points_of(arguments, model, Path(floats))) for model, _, floats in pairs}
    tables = [f"**{model}**\n\n{report.table([row(*each) for each in points])}" for model, points in results.items()]
    print(*tables, sep="\n\n")
    if arguments.write:
        report.publish("sizes", "\n\n".join([*tables, report.setting("llama-cpp-python")]), "quantizing.md")
        plot(results)


if __name__ == "__main__":
    main()
