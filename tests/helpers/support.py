"""Random weights, float64 references, and memory that faults when it is overrun."""

import contextlib
import ctypes
import math
import mmap
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import numpy as np

import bitmill
from bitmill.kernels.matmul import arena
from bitmill.quant.blockwise import Blockwise
from bitmill.quant.coding import TRELLISES
from bitmill.quant.hadamard import with_own_signs
from bitmill.runtime import plan

BOUNDS = {"float": 2e-6, "dot": 0.01, "lut": 0.015}
WIDTHS = [1, 2, "ternary", 3, 4, 5, 6, 7, 8]
LUT_WIDTHS = [1, 2, "ternary", 3, 4]


def top_code(bits):
    return 2 if bits == "ternary" else 2**bits - 1


def default_zero(bits):
    return {"ternary": 1, 1: 0.5}.get(bits) or 2 ** (bits - 1)


def random_weights(rng, shape, bits, block=32, zeros=None, scale_type=np.float16):
    """A Quantized, and its float64 values worked out from the codes. `zeros` is None, "whole" or "fractional"."""
    inputs, top = shape[-1], top_code(bits)
    per_block = (*shape[:-1], math.ceil(inputs / block) if block else 1)
    codes = rng.integers(0, top + 1, shape, np.uint8)
    size = 3 / top / math.sqrt(max(inputs, 1))
    scales = (rng.uniform(0.5, 1.5, per_block) * rng.choice([-size, size], per_block)).astype(scale_type)
    points = {
        None: None,
        "whole": rng.integers(0, top + 1, per_block),
        "fractional": rng.uniform(0, top, per_block).astype(scale_type),
    }[zeros]
    blocks = np.arange(inputs) // (block or max(inputs, 1))
    zero = default_zero(bits) if points is None else points.astype(np.float64)[..., blocks]
    values = (codes.astype(np.float64) - zero) * scales.astype(np.float64)[..., blocks]
    return bitmill.Quantized.from_codes(codes, scales, points, bits=bits, block_size=block), values


def random_trellis(rng, shape, bits, hadamard_block=None):
    stream = rng.integers(0, 256, (shape[0], int(shape[1] * bits) // 8), np.uint8)
    scales = Blockwise((rng.integers(500, 1500, (shape[0], 1)) / 2**19).astype(np.float32), None, "float32")
    hadamard = hadamard_block and with_own_signs(hadamard_block, shape[1])
    return bitmill.Quantized(shape, TRELLISES[f"trellis{bits:g}"], stream, (scales,), 0, hadamard=hadamard)


def gaussian(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def error(found, expected):
    """Relative L2. A NaN fails every comparison with a bound."""
    assert found.shape == expected.shape
    expected = expected.astype(np.float64)
    return np.linalg.norm(found.astype(np.float64) - expected) / np.linalg.norm(expected)


def same_bits(a, b):
    return a.shape == b.shape and a.tobytes() == b.tobytes()


def guarded_bytes(count):
    """Bytes that read as NaN, and end where a page that cannot be touched begins."""
    if sys.platform == "win32":
        return np.full(count, 0xFF, np.uint8)
    usable = -(-count // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, usable + mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + usable), mmap.PAGESIZE, 0) == 0
    pages[:usable] = 0xFF
    return pages[usable - count : usable]


def guarded(array):
    copy = guarded_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class _NoReuse(list):
    def append(self, scratch):
        pass


@contextlib.contextmanager
def guarded_internals():
    """Packed weights and each call's scratch come from `guarded_bytes`."""
    with (
        mock.patch.object(plan, "aligned_bytes", guarded_bytes),
        mock.patch.object(plan, "_spare_scratch", _NoReuse()),
        mock.patch.object(arena, "aligned_bytes", guarded_bytes),
    ):
        yield


def run_python(source, *, timeout=300, **environment):
    """Runs a program in a new process, which must succeed, and returns what it printed."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path])} | environment
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root
