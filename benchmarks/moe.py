"""Mixtures of experts beside ONNX Runtime's QMoE.

python benchmarks/moe.py [--write]
"""

import itertools

import limits
import numpy as np
import report

import bitmill
from bitmill.cli.bench import peer
from bitmill.cli.bench.timing import interleave

ROUNDS = 11
WORKING_SET = 160e6
# Experts, top k, hidden, intermediate.
SHAPES = {"Granite 1B": (32, 8, 1024, 512), "Qwen3-30B-A3B": (128, 8, 2048, 768)}
ENCODINGS = [(4, 32), (4, None), (2, 64)]
rng = np.random.default_rng(0)


def random_experts(shape, bits, block):
    codes = rng.integers(0, 2**bits, shape[1:], np.uint8)
    scales = rng.uniform(0.002, 0.01, (shape[1], shape[2] // (block or shape[2]))).astype(np.float16)
    rows = bitmill.Quantized.from_codes(codes, scales, bits=bits, block_size=block)
    return rows.take(rng.integers(0, shape[1], shape[:2]))


def compare(name, bits, block, token_counts=(1, 16, 128)):
    experts, k, width, hidden = SHAPES[name]
    shapes = {"gate": (experts, hidden, width), "up": (experts, hidden, width), "down": (experts, width, hidden)}
    depth = int(WORKING_SET / (3 * experts * width * hidden * bits / 8)) + 1
    layers = [{part: random_experts(shape, bits, block) for part, shape in shapes.items()} for _ in range(depth)]
    nodes = (peer.qmoe_node(layer, k) for layer in layers)
    mixtures = [bitmill.onnx.QMoE(**tensors, **attributes, accuracy_level=4) for tensors, attributes in nodes]
    for threads in (1, 2):
        bitmill.set_num_threads(threads)
        sessions = peer.moe_sessions(layers, k, threads)
        hooked = {"hooked": peer.moe_sessions(layers, k, threads, levels=[4], hook=True)["level 4"]}
        for tokens in token_counts:
            seconds = interleave(contenders(mixtures, sessions | hooked, SHAPES[name], tokens), ROUNDS)
            best = min(sessions, key=seconds.get)
            row = {
                "Shape": name,
                "Weights": f"{bits} bits, {f'block {block}' if block else 'per row'}",
                "Tokens": tokens,
                "Threads": threads,
                "bitmill, ms": f"{seconds['bitmill'] / depth * 1e3:.2f}",
                "ONNX Runtime, ms": f"{seconds[best] / depth * 1e3:.2f} ({best})",
                "Speed-up": f"{seconds[best] / seconds['bitmill']:.2f}x",
                "Of its limit": limits.share(seconds),
                "Speed-up inside it": f"{seconds[best] / seconds['hooked']:.2f}x",
            }
            yield row


def contenders(mixtures, sessions, shape, tokens):
    """Each call takes the next of the same routes."""
    experts, k, width, hidden = shape
    x = rng.standard_normal((tokens, width), np.float32)
    routes = rng.standard_normal((32, tokens, experts), np.float32)

    def cycling(run, inputs=routes):
        upcoming = itertools.cycle(inputs)
        return lambda: run(next(upcoming))

    def reader(logits):
        chosen = np.unique(bitmill.route(logits, k=k)[0])
        stacks = [stack for moe in mixtures for stack in moe.mixture.stacks]
        return limits.reader(
            [array[e] for stack in stacks for e in chosen for array in (stack.codes, *stack.block_parameters)]
        )

    runs = {name: cycling(lambda logits, s=session: peer.run_moe(s, x, logits)) for name, session in sessions.items()}
    runs["bitmill"] = cycling(lambda logits: [moe(x, logits) for moe in mixtures])
    runs["read"] = cycling(lambda read: read(), list(map(reader, routes)))
    if tokens > 1:
        runs["int8"] = limits.multiplier(len(mixtures) * tokens * k * 3 * width * hidden)
    return runs


def beside_qmoe():
    for name, encoding in itertools.product(SHAPES, ENCODINGS):
        yield from compare(name, *encoding)


if __name__ == "__main__":
    report.run(__doc__, "moe", [beside_qmoe], "onnxruntime")
