"""The table of targets, and the choice among them."""

import functools
import os

from bitmill.simd import host
from bitmill.simd.target import Target
from bitmill.simd.targets import avx2, avx512, avxvnni, dotprod, neon, portable

# By architecture, fastest first.
TARGETS = {
    "x86_64": {"avx512": avx512.describe, "avxvnni": avxvnni.describe, "avx2": avx2.describe},
    "aarch64": {"dotprod": dotprod.describe, "neon": neon.describe},
}


@functools.cache
def available() -> dict[str, Target]:
    """The targets that this CPU can run, fastest first."""
    triple = host.triple()
    features = host.features()
    described = (describe(triple, features) for describe in TARGETS.get(host.architecture(), {}).values())
    runnable = {target.name: target for target in described if features.issuperset(target.features)}
    return runnable | {"portable": portable.describe(triple, features)}


def current() -> Target:
    """The target that BITMILL_TARGET names, or else the fastest."""
    runnable = available()
    name = os.environ.get("BITMILL_TARGET") or next(iter(runnable))
    if name not in runnable:
        known = any(name in table for table in TARGETS.values())
        problem = "this CPU lacks those instructions" if known else "there is no such target"
        raise ValueError(f"BITMILL_TARGET is {name!r}, but {problem}. Unset it, or use {' or '.join(runnable)}.")
    return runnable[name]
