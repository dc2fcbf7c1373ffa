"""Files for llama.cpp and ONNX Runtime, whoever wrote them, each scored by the stock program. Needs llama-cpp-python.

python benchmarks/exports.py [--write] TEXT LABEL=FILE.gguf ... LABEL=FILE.onnx ...
"""

import json
import os
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import quality
import report

import bitmill
from bitmill.base.config import Config
from bitmill.calibration.passes.scores import log_softmax
from bitmill.engine.evaluation.perplexity import WINDOW
from bitmill.text.tokenizers.tokenizer import Tokenizer

WINDOWS = 16


def in_onnxruntime(file, text, is_registered=False):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("mlas.use_lut_gemm", "1")
    if is_registered:
        bitmill.onnx.register(options, kernel="auto")
    session = onnxruntime.InferenceSession(file, options)
    tokenizer = Tokenizer(file.with_name("tokenizer.json").read_text(encoding="utf-8"), Config("", {}))
    ids = np.array(tokenizer.encode(text, add_start=True))
    head_size = json.loads(file.with_name("genai_config.json").read_text())["model"]["decoder"]["head_size"]
    inputs = {each.name: each.shape for each in session.get_inputs()}
    feed = {"attention_mask": np.ones((1, WINDOW), np.int64), "position_ids": np.arange(WINDOW)[None]}
    feed = {name: array for name, array in feed.items() if name in inputs}
    feed |= {name: np.zeros((1, s[1], 0, head_size), np.float32) for name, s in inputs.items() if "past" in name}
    losses = []
    for window in ids[: WINDOWS * WINDOW].reshape(WINDOWS, WINDOW):
        logits = session.run(["logits"], feed | {"input_ids": window[None]})[0][0, WINDOW // 2 : -1]
        losses.append(-log_softmax(logits)[np.arange(len(logits)), window[WINDOW // 2 + 1 :]])
    return np.exp(np.mean(losses))


def score(text, label, path):
    file = Path(path)
    is_onnx = file.suffix == ".onnx"
    perplexity = in_onnxruntime(file, text) if is_onnx else quality.theirs(path, text, WINDOWS)[0]
    return {
        "File": label,
        "Run by": "ONNX Runtime" if is_onnx else "llama.cpp",
        "MB": f"{sum(part.stat().st_size for part in file.parent.glob(f'{file.name}*')) / 1e6:.0f}",
        "WikiText-2": f"{perplexity:.2f}",
        "After `register`": f"{in_onnxruntime(file, text, is_registered=True):.2f}" if is_onnx else "",
    }


def main():
    parser = report.parser(__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("pairs", nargs="+")
    arguments = parser.parse_args()
    text = arguments.text.read_text(encoding="utf-8")[:200_000]
    rows = (score(text, *pair.rpartition("=")[::2]) for pair in arguments.pairs)
    report.deliver("exports", rows, "onnxruntime", arguments.write)


if __name__ == "__main__":
    main()
