"""A thousand paragraphs through all-MiniLM-L6-v2, tokenizing included. Needs the `oracle` extra.

python benchmarks/embed.py [--write] TEXT

TEXT has a paragraph on each line, as WikiText does. The peers sort by length, which keeps their padding small.
"""

import os
import tempfile
import time
from functools import partial
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import report
import tokenizers
import torch
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer

import bitmill
from bitmill.checkpoints.store.hub import locate
from bitmill.cli.bench.timing import wait_for_quiet

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
EXPORTED = "Xenova/all-MiniLM-L6-v2"
LONGEST = 256
PARAGRAPHS = 1000
BATCHES = (1, 4, 16, 32)
THREADS = 2
ROUNDS = 3


def onnx_runtime(model, *, registered=False):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    if registered:
        bitmill.onnx.register(options)
    session = onnxruntime.InferenceSession(model, options)
    tokenizer = tokenizers.Tokenizer.from_file(str(locate(MODEL) / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(LONGEST)

    def embed(texts, batch_size):
        encoded = [each.ids for each in tokenizer.encode_batch(texts)]
        order = np.argsort(list(map(len, encoded)))
        vectors = np.empty((len(texts), 384), np.float32)
        for first in range(0, len(texts), batch_size):
            batch = order[first : first + batch_size]
            ids = np.zeros((len(batch), len(encoded[batch[-1]])), np.int64)
            for row, index in zip(ids, batch, strict=True):
                row[: len(encoded[index])] = encoded[index]
            mask = ids > 0
            given = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}
            vectors[batch] = (mask[:, None].astype(np.float32) @ session.run(None, given)[0])[:, 0]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def timed(embed):
    wait_for_quiet()
    start = time.perf_counter()
    vectors = embed()
    return time.perf_counter() - start, vectors


def at_its_best(embed, texts):
    sample = sorted(texts, key=len)[PARAGRAPHS // 2 :][: max(BATCHES)]
    seconds = [[timed(partial(embed, sample, batch_size=size))[0] for size in BATCHES] for _ in range(ROUNDS)]
    return partial(embed, texts, batch_size=BATCHES[np.median(seconds, axis=0).argmin()])


def compare(texts, folder):
    floats, int8 = (hf_hub_download(EXPORTED, f"onnx/{name}.onnx") for name in ("model", "model_quantized"))
    bitmill.quantize_model(floats, blocks := folder / "model.onnx")
    bitmill.set_num_threads(THREADS)
    torch.set_num_threads(THREADS)
    contenders = {
        "bitmill, 8 bits": partial(bitmill.load_encoder(MODEL).embed, texts, truncate=True),
        "ONNX Runtime with bitmill, 8 bits": at_its_best(onnx_runtime(blocks, registered=True), texts),
        "ONNX Runtime, 8 bits": at_its_best(onnx_runtime(blocks), texts),
        "ONNX Runtime, int8": at_its_best(onnx_runtime(int8), texts),
        "sentence-transformers, float32": at_its_best(SentenceTransformer(str(locate(MODEL))).encode, texts),
    }
    seconds = {name: [] for name in contenders}
    vectors = {}
    for turn in range(ROUNDS):
        for name, embed in contenders.items():
            if not turn or seconds[name][0] < 3 * min(first for first, *_ in seconds.values()):  # Far behind runs once.
                taken, vectors[name] = timed(embed)
                seconds[name].append(taken)
    seconds = {name: np.median(each) for name, each in seconds.items()}
    ours, *_, exact = contenders
    for name in contenders:
        yield {
            "Engine": name,
            "Paragraphs/s": f"{len(texts) / seconds[name]:.0f}",
            "bitmill's speed-up": f"{seconds[name] / seconds[ours]:.2f}x",
            "Lowest cosine with float32": f"{(vectors[name] * vectors[exact]).sum(axis=1).min():.4f}",
        }


def main():
    parser = report.parser(__doc__)
    parser.add_argument("text", type=Path)
    arguments = parser.parse_args()
    lines = map(str.strip, arguments.text.read_text(encoding="utf-8-sig").splitlines())
    texts = [line for line in lines if line and not line.startswith("=")][:PARAGRAPHS]
    with tempfile.TemporaryDirectory() as folder:
        report.deliver("embed", compare(texts, Path(folder)), "onnxruntime", arguments.write)


if __name__ == "__main__":
    main()
