"""From a kernel written against the builder to the address of its machine code."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from typing import TypeVarTuple

from bitmill.jit import cache, compiler, loader, selfcheck
from bitmill.simd import targets
from bitmill.simd.builder import Builder
from bitmill.simd.target import Target

Settings = TypeVarTuple("Settings")

# How many kernels this process has "compiled", and how many it found "cached" on disk.
statistics: Counter[str] = Counter()

_addresses: dict[Hashable, int] = {}
_checked: set[Target] = set()
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # A child must not inherit LLVM in the middle of a compile.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def native(kernel: Callable[[Builder, *Settings], None], *settings: *Settings) -> int:
    """The address of `kernel`, specialized on `settings` for the current target. It is never unloaded."""
    with _lock:
        target = targets.current()
        if target.checks_itself and target not in _checked:
            selfcheck.check(target, _native_for)
            _checked.add(target)
        return _native_for(target, kernel, *settings)


def _native_for(target: Target, kernel: Callable[[Builder, *Settings], None], *settings: *Settings) -> int:
    identity = (kernel, settings, target)
    if identity not in _addresses:
        source = generate(target, kernel, *settings)
        key = compiler.fingerprint(source, target)
        code = cache.read(key)
        statistics["compiled" if code is None else "cached"] += 1
        if code is None:
            code = compiler.to_object(source, target)
            cache.write(key, code)
        _addresses[identity] = loader.load(code, target)
    return _addresses[identity]


def generate(target: Target, kernel: Callable[[Builder, *Settings], None], *settings: *Settings) -> str:
    """The kernel's IR, for any target."""
    builder = Builder(target)
    kernel(builder, *settings)
    return builder.module()
