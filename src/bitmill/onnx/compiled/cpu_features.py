"""The targets that a compiled library holds, and how its generated code finds out which of them the CPU can run."""

from dataclasses import replace

from bitmill.onnx.compiled.libc import libc
from bitmill.simd import host
from bitmill.simd.builder import Builder
from bitmill.simd.target import Target
from bitmill.simd.targets import TARGETS
from bitmill.simd.tuning import table
from bitmill.simd.types import BOOL, I32
from bitmill.simd.values import Value

_EAX, _EBX, _ECX, _EDX = range(4)
_YMM_STATE, _ZMM_STATE = 0x06, 0xE6  # Bits of XCR0: the registers that the operating system saves.
_OSXSAVE = 1 << 27
# Each feature's leaf and subleaf of CPUID, its register and bit there, and the state that it needs.
_X86 = {
    "fma": (1, 0, _ECX, 12, _YMM_STATE),
    "f16c": (1, 0, _ECX, 29, _YMM_STATE),
    "avx2": (7, 0, _EBX, 5, _YMM_STATE),
    "avx512f": (7, 0, _EBX, 16, _ZMM_STATE),
    "avx512dq": (7, 0, _EBX, 17, _ZMM_STATE),
    "avx512bw": (7, 0, _EBX, 30, _ZMM_STATE),
    "avx512vl": (7, 0, _EBX, 31, _ZMM_STATE),
    "avx512vbmi": (7, 0, _ECX, 1, _ZMM_STATE),
    "gfni": (7, 0, _ECX, 8, 0),
    "avx512vnni": (7, 0, _ECX, 11, _ZMM_STATE),
    "avxvnni": (7, 1, _EAX, 4, _YMM_STATE),
}
_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARM = {"neon": (_AT_HWCAP, 1), "dotprod": (_AT_HWCAP, 20), "i8mm": (_AT_HWCAP2, 13)}


def targets_for(triple: str) -> list[Target]:
    """Lists them with the fastest first. They are tuned as for the CPU at hand."""
    # AVX-512 also comes without VBMI and GFNI, as on Cascade Lake, and without VNNI, as on Skylake.
    known = [frozenset(_X86), frozenset({"avx512vnni"}), frozenset()]
    described = (
        describe(triple, features)
        for name, describe in TARGETS[triple.partition("-")[0]].items()
        for features in (known if name == "avx512" else known[:1])
    )
    return [replace(each, tuning=table.tuning_for(host.cpu(), each.full_name)) for each in described]


def can_run(b: Builder, target: Target) -> Value:
    has = _has_on_x86 if target.triple.startswith("x86_64") else _has_on_arm
    found = b.constant(BOOL, 1)
    for feature in target.features:
        found &= has(b, feature)
    return found


def _has_on_arm(b: Builder, feature: str) -> Value:
    entry, bit = _ARM[feature]
    return (libc(b, "getauxval")(entry) >> bit & 1).ne(0)


def _has_on_x86(b: Builder, feature: str) -> Value:
    leaf, subleaf, register, bit, state = _X86[feature]
    saved = b.variable(b.constant(I32, 0))
    with b.when((_cpuid(b, 1, 0, _ECX) & _OSXSAVE).ne(0)):
        saved.value = b.emit(I32, 'call i32 asm sideeffect "xgetbv", "={ax},{cx},~{dx}"(i32 0)')
    is_listed = (_cpuid(b, 0, 0, _EAX) >= leaf) & (_cpuid(b, leaf, subleaf, register) >> bit & 1).ne(0)
    return is_listed & (saved.value & state).eq(state)


def _cpuid(b: Builder, leaf: int, subleaf: int, register: int) -> Value:
    four = "{i32, i32, i32, i32}"
    name = f"%{b.label()}"
    b.statement(f'{name} = call {four} asm "cpuid", "={{ax}},={{bx}},={{cx}},={{dx}},0,2"(i32 {leaf}, i32 {subleaf})')
    return b.emit(I32, f"extractvalue {four} {name}, {register}")
