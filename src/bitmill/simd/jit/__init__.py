"""From a kernel written against the builder to the address of its machine code."""

import os
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVarTuple

from bitmill.base import caches
from bitmill.simd import host, targets
from bitmill.simd.builder import Builder
from bitmill.simd.jit import cache, compiler, loader, selfcheck
from bitmill.simd.target import Target

Specialization = TypeVarTuple("Specialization")

# How many kernels this process has "compiled", and how many it found "cached" on disk.
statistics: Counter[str] = Counter()

_addresses: dict[tuple[Callable[..., None], tuple[Any, ...], Target], int] = {}
_checked: set[Target] = set()
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # A child must not inherit LLVM in the middle of a compile.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def current_target() -> Target:
    """What `native` compiles for, and so what a kernel finds in its builder."""
    return targets.current()


def native(kernel: Callable[[Builder, *Specialization], None], *settings: *Specialization) -> int:
    """The address of `kernel`, specialized on `settings` for the current target. It is never unloaded."""
    target = targets.current()
    if address := _addresses.get((kernel, settings, target)):  # Without waiting for another thread's compile.
        return address
    with _lock:
        if target.checks_itself and target not in _checked:
            _check_once(target)
            _checked.add(target)
        return _native_for(target, kernel, *settings)


def _check_once(target: Target) -> None:
    """The cache remembers that this kind of CPU has passed."""
    key = compiler.fingerprint(repr((caches.code_digest(), host.cpu(), target)), target)
    if not cache.read(key):
        selfcheck.check(target, _native_for)
        cache.write(key, b"passed")


def _native_for(target: Target, kernel: Callable[[Builder, *Specialization], None], *settings: *Specialization) -> int:
    identity = (kernel, settings, target)
    if identity not in _addresses:
        code, was_compiled = _object_code(target, kernel, *settings)
        statistics["compiled" if was_compiled else "cached"] += 1
        _addresses[identity] = loader.load(code, target)
    return _addresses[identity]


def kernel_at(address: int) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """Returns the kernel and the settings for which `native` gave this address."""
    with _lock:
        (found,) = ((kernel, settings) for (kernel, settings, _), at in _addresses.items() if at == address)
    return found


def object_code(
    target: Target, kernel: Callable[[Builder, *Specialization], None], *settings: *Specialization
) -> bytes:
    """Compiles a kernel for any target, and does not load it."""
    with _lock:
        return _object_code(target, kernel, *settings)[0]


def _object_code(
    target: Target, kernel: Callable[[Builder, *Specialization], None], *settings: *Specialization
) -> tuple[bytes, bool]:
    """Object code is kept under two keys.

    Its IR outlives changes to other code, and its name spares generating the IR.
    """
    name = _name(target, kernel, settings)
    if name and (code := cache.read(name)):
        return code, False
    source = generate(target, kernel, *settings)
    key = compiler.fingerprint(source, target)
    cached = cache.read(key)
    code = cached or compiler.to_object(source, target)
    for missing in filter(None, (name, None if cached else key)):
        cache.write(missing, code)
    return code, not cached


def _name(target: Target, kernel: Callable[..., None], settings: object) -> str | None:
    """A key, if bitmill's own source says all that the kernel is."""
    homes = (kernel.__module__, type(target).__module__)
    if "<" in kernel.__qualname__ or not all(home.startswith("bitmill.") for home in homes):
        return None
    return compiler.fingerprint(repr((caches.code_digest(), homes, kernel.__qualname__, settings, target)), target)


def generate(target: Target, kernel: Callable[[Builder, *Specialization], None], *settings: *Specialization) -> str:
    """The kernel's IR, for any target."""
    builder = Builder(target)
    kernel(builder, *settings)
    return builder.module()
