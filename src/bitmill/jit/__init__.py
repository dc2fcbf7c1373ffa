"""From a kernel written against the builder to the address of its machine code."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from typing import TypeVarTuple

from bitmill.jit import cache, compiler, loader
from bitmill.simd import targets
from bitmill.simd.builder import Builder

Settings = TypeVarTuple("Settings")

# How many kernels this process has "compiled", and how many it found "cached" on disk.
statistics: Counter[str] = Counter()

_addresses: dict[Hashable, int] = {}
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # A child must not inherit LLVM in the middle of a compile.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def native(kernel: Callable[[Builder, *Settings], None], *settings: *Settings) -> int:
    """The address of `kernel`, specialized on `settings` for the current target. It is never unloaded."""
    with _lock:
        target = targets.current()
        identity = (kernel, settings, target)
        if identity not in _addresses:
            builder = Builder(target)
            kernel(builder, *settings)
            source = builder.module()
            key = compiler.fingerprint(source, target)
            code = cache.read(key)
            statistics["compiled" if code is None else "cached"] += 1
            if code is None:
                code = compiler.to_object(source, target)
                cache.write(key, code)
            _addresses[identity] = loader.load(code, target)
        return _addresses[identity]
