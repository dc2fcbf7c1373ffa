"""One digest of many layers' outputs. Run as a program, it prints that of each target with fused multiply-add."""

import hashlib
import os

import numpy as np

import bitmill
from bitmill.simd import targets

ENCODINGS = {
    "lut": [(1, 32), (2, 64), (3, 16), (4, 32), ("ternary", None)],
    "dot": [(2, 64), (4, 32), (6, 16), (8, 64), ("nvfp4", 16)],
    "float": [(4, 32), ("mxfp4", 32)],
}


def digest():
    rng, found = np.random.default_rng(0), hashlib.sha256()

    def floats(*shape):  # From integers, because NumPy's own normal numbers may depend on the CPU.
        return (rng.integers(-9999, 10000, (*shape, 3)).sum(-1) / 9973).astype(np.float32)

    x = floats(31, 200)
    for kernel, encodings in ENCODINGS.items():
        for bits, block in encodings:
            weights = bitmill.quantize(floats(70, 200), bits=bits, block_size=block)
            layer = bitmill.Linear(weights, floats(70), kernel=kernel)
            found.update(layer(x).tobytes() + layer(x[:1]).tobytes())
        gate, up, down = (bitmill.quantize(floats(4, *s) / 8, bits=4) for s in ((50, 200), (50, 200), (200, 50)))
        moe = bitmill.MoE(gate=gate, up=up, down=down, down_bias=floats(4, 200), kernel=kernel)
        found.update(moe(x, *bitmill.route(floats(31, 4), k=2)).tobytes())
    found.update(bitmill.Linear(floats(70, 200).astype(np.float16))(x).tobytes())
    return found.hexdigest()


if __name__ == "__main__":
    for name, target in targets.available().items():
        if target.has_fma:
            os.environ["BITMILL_TARGET"] = name
            print(name, digest())
