"""A whole model in onnxruntime-genai, with and without bitmill. Needs the `oracle` extra.

python benchmarks/onnx_model.py FOLDER [--write]

The model is exported into FOLDER by genai's own builder, unless it is there already.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import moe
import numpy as np
import onnx
import onnxruntime
import onnxruntime_genai as og
import report
from onnx import numpy_helper

import bitmill
from bitmill.formats.onnx.nbits import read_nbits, write_nbits
from bitmill.measure import peer
from bitmill.measure.timing import interleave, wait_for_quiet

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
THREADS = 2
PROMPT = 256
ANSWER = 48
ROUNDS = 11
IDS = np.random.default_rng(0).integers(100, 40000, PROMPT + ANSWER).astype(np.int32)


def export(folder):
    if not (folder / "model.onnx").exists():
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", MODEL, "-p", "int4", "-e", "cpu"]
        subprocess.run(
            [*builder, "-o", folder, "-c", folder / "cache", "--extra_options", "hf_token=false"], check=True
        )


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
    options |= {"custom_ops_library": bitmill.onnx.write_library(folder)} if hooked else {}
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


def feed(session, tokens, past):
    inputs = {"input_ids": IDS[None, :tokens].astype(np.int64), "attention_mask": np.ones((1, past + tokens), np.int64)}
    return inputs | {i.name: np.zeros((1, 3, past, 64), np.float32) for i in session.get_inputs() if "past" in i.name}


def share_of_other_operators(folder, tokens, past):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.enable_profiling = True
    options.profile_file_prefix = str(folder / "profile")
    bitmill.onnx.register(options)
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    for _ in range(5):
        session.run(None, feed(session, tokens, past))
    profile = Path(session.end_profiling())
    times = defaultdict(list)
    for event in json.loads(profile.read_text()):
        if event["name"].endswith("kernel_time"):
            times[event["name"], event["args"]["op_name"]].append(event["dur"])
    profile.unlink()
    medians = {key: np.median(durations) for key, durations in times.items()}
    return sum(t for (_, op), t in medians.items() if op != "MatMulNBits") / sum(medians.values())


def row(work, ours, stock, others=""):
    return {"Work": work, "bitmill, tokens/s": f"{1 / ours:.0f}", "Stock, tokens/s": f"{1 / stock:.0f}"} | {
        "Speed-up": f"{stock / ours:.2f}x",
        "Left in other operators": others and f"{others:.0%}",
    }


def whole_model(name, folder, **options):
    models = [genai_model(folder, hooked, **options) for hooked in (True, False)]
    ours, stock = np.median([list(map(prefill_and_decode_seconds, models)) for _ in range(ROUNDS)], axis=0)
    yield row(f"{name}, prefill", ours[0], stock[0], share_of_other_operators(folder, PROMPT, 0))
    yield row(f"{name}, decode", ours[1], stock[1], share_of_other_operators(folder, 1, PROMPT))


def stack_of_experts():
    shapes = {"gate": (32, 512, 1024), "up": (32, 512, 1024), "down": (32, 1024, 512)}
    layers = [{part: moe.random_experts(shape, 4, 32) for part, shape in shapes.items()} for _ in range(6)]
    sessions = [peer.moe_sessions(layers, 8, THREADS, levels=[0], hook=hook)["level 0"] for hook in (True, False)]
    for tokens in (1, 128):
        x, logits = (moe.rng.standard_normal((tokens, n), np.float32) for n in (1024, 32))
        ours, stock = interleave(
            {str(i): partial(peer.run_moe, s, x, logits) for i, s in enumerate(sessions)}, ROUNDS
        ).values()
        yield row(f"Six 4-bit QMoE layers, no accuracy level, {tokens} token(s)", ours / tokens, stock / tokens)


def resident_megabytes(folder, hooked):
    program = f"""if True:
        import bitmill, onnxruntime, psutil
        before, options = psutil.Process().memory_info().rss, onnxruntime.SessionOptions()
        {"bitmill.onnx.register(options)" if hooked else ""}
        session = onnxruntime.InferenceSession({str(folder / "model.onnx")!r}, options)
        print((psutil.Process().memory_info().rss - before) // 10**6)"""
    return int(subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout)


def main():
    parser = report.parser(__doc__)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    export(four := arguments.folder / "4-bit")
    two = rewritten(four, arguments.folder / "2-bit", to_two_bits)
    rows = [
        *whole_model("4 bits", four),
        *whole_model("2 bits, LUT on", two, **{"mlas.use_lut_gemm": "1"}),
        *stack_of_experts(),
    ]
    ours, stock = (resident_megabytes(four, hooked) for hooked in (True, False))
    memory = f"A 4-bit session adds {ours} MB of resident memory with bitmill, and {stock} MB without."
    print(text := f"{report.table(rows)}\n\n{memory}\n\n{report.setting('onnxruntime', 'onnxruntime-genai')}")
    if arguments.write:
        report.publish("onnx model", text)


if __name__ == "__main__":
    main()
