"""Whole models in onnxruntime-genai, with and without bitmill. Needs the `oracle` extra.

python benchmarks/genai.py [--write] FOLDER [LABEL=GENAI_FOLDER ...]

Models that FOLDER lacks are exported into it: SmolLM2 by genai's own builder, and Granite by bitmill.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime_genai as og
import report
from onnx import numpy_helper

import bitmill
from bitmill.checkpoints.store.hub import locate
from bitmill.cli.bench.timing import wait_for_quiet
from bitmill.onnx.tensors.nbits import read_nbits, write_nbits

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "1.7B"))
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
THREADS = 2
PROMPT = 256
ANSWER = 48
ROUNDS = 5
IDS = np.random.default_rng(0).integers(100, 40000, PROMPT + ANSWER).astype(np.int32)


def export(model, folder, *options):
    if not (folder / "model.onnx").exists():
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", locate(model), "-p", "int4"]
        places = ["-o", folder, "-c", folder / "cache"]
        subprocess.run([*builder, "-e", "cpu", *places, "--extra_options", "hf_token=false", *options], check=True)
    return folder


def rewritten(folder, destination, change):
    """A copy of the model, with `change` applied to each MatMulNBits node."""
    shutil.copytree(folder, destination, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model.onnx*", "cache"))
    model = onnx.load(folder / "model.onnx")
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "MatMulNBits":
            change(node, {attribute.name: attribute for attribute in node.attribute}, constants)
    onnx.save(model, destination / "model.onnx")
    return destination


def to_two_bits(node, attributes, constants):
    if "lm_head" not in node.name:  # The embedding shares its weights.
        stated = {name: attributes[name].i for name in ("K", "N", "bits", "block_size")}
        floats = read_nbits(*(numpy_helper.to_array(constants[name]) for name in node.input[1:]), None, None, **stated)
        tensors = write_nbits(bitmill.quantize(floats.dequantize(), bits=2, symmetric=True))
        for name, array in zip(node.input[1:], tensors.values(), strict=True):
            constants[name].CopyFrom(numpy_helper.from_array(array, name))
        attributes["bits"].i = 2


def genai_model(folder, hooked, **options):
    options |= {"custom_ops_library": bitmill.onnx.write_library(folder, kernel="auto")} if hooked else {}
    config = og.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": THREADS} | options}}}))
    return og.Model(config)


def prefill_and_decode_seconds(model):
    parameters = og.GeneratorParams(model)
    parameters.set_search_options(max_length=PROMPT + ANSWER + 1, min_length=PROMPT + ANSWER + 1)
    generator = og.Generator(model, parameters)
    wait_for_quiet()
    start = time.perf_counter()
    generator.append_tokens(IDS[:PROMPT])
    generator.generate_next_token()
    middle = time.perf_counter()
    for _ in range(ANSWER - 1):
        generator.generate_next_token()
    return (middle - start) / PROMPT, (time.perf_counter() - middle) / (ANSWER - 1)


def whole_model(name, folder, **options):
    models = [genai_model(folder, hooked, **options) for hooked in (True, False)]
    ours, stock = np.median([list(map(prefill_and_decode_seconds, models)) for _ in range(ROUNDS)], axis=0)
    row = {"Model": name}
    for phase, own, theirs in zip(("Prefill", "Decode"), ours, stock, strict=True):
        row |= {
            f"{phase}, tokens/s": f"{1 / own:.0f} against {1 / theirs:.0f}",
            f"{phase} speed-up": f"{theirs / own:.2f}x",
        }
    return row | {"Resident MB": " against ".join(str(resident_megabytes(folder, hooked)) for hooked in (True, False))}


def resident_megabytes(folder, hooked):
    program = f"""if True:
        import bitmill, onnxruntime, psutil
        before, options = psutil.Process().memory_info().rss, onnxruntime.SessionOptions()
        {"bitmill.onnx.register(options, kernel='auto')" if hooked else ""}
        session = onnxruntime.InferenceSession({str(folder / "model.onnx")!r}, options)
        print((psutil.Process().memory_info().rss - before) // 10**6)"""
    return int(subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout)


def main():
    parser = report.parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("others", nargs="*")
    arguments = parser.parse_args()
    four = export(SMALL, arguments.folder / "4-bit")
    if not (granite := arguments.folder / "granite").exists():
        bitmill.quantize_model(GRANITE, granite / "model.onnx")
    two = rewritten(four, arguments.folder / "2-bit", to_two_bits)
    lut = {"mlas.use_lut_gemm": "1"}
    models = [
        ("SmolLM2-135M, 4 bits", four, {}),
        ("The same, with a pruned head", export(SMALL, arguments.folder / "pruned", "prune_lm_head=true"), {}),
        ("SmolLM2-135M, 2 bits, LUT on", two, lut),
        ("SmolLM2-1.7B, 4 bits", export(LARGE, arguments.folder / "big"), {}),
        ("Granite, 4 bits", granite, {}),
    ]
    models += [(label, Path(folder), lut) for label, _, folder in (each.rpartition("=") for each in arguments.others)]
    rows = (whole_model(name, folder, **options) for name, folder, options in models)
    report.deliver("onnx model", rows, "onnxruntime-genai", arguments.write)


if __name__ == "__main__":
    main()
