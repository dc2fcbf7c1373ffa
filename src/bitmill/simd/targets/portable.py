"""Any 64-bit little-endian CPU that LLVM knows, in plain vector code."""

from bitmill.simd.target import Target


def describe(triple: str, *, x86_fma: bool = False) -> Target:
    # Of those CPUs, only x86 may lack a fused multiply-add.
    has_fma = x86_fma or not triple.startswith("x86_64")
    return Target("portable", triple, features=("fma",) if x86_fma else (), has_fma=has_fma)
