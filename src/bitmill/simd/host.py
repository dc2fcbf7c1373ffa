"""What CPU this process runs on."""

import importlib
import platform

import llvmlite.binding as llvm


def triple() -> str:
    return str(llvm.get_process_triple())


def architecture() -> str:
    name = triple().partition("-")[0]
    return "aarch64" if name == "arm64" else name


def cpu_name() -> str:
    return f"{llvm.get_host_cpu_name()} ({platform.machine()})"


def features() -> frozenset[str]:
    """LLVM's names for the instruction sets that both the CPU and the operating system support."""
    if architecture() == "aarch64":  # LLVM may report nothing here. NumPy asks the operating system.
        found = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
        return frozenset({"neon", "dotprod"} if found.get("ASIMDDP") else {"neon"})
    if architecture() != "x86_64":
        return frozenset()
    return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
