"""`bitmill info`."""

from importlib.metadata import version
from pathlib import Path

import bitmill
from bitmill.cli import terminal
from bitmill.jit import cache
from bitmill.simd import host, targets


def info() -> None:
    """Show the CPU, the target, the threads and the cache."""
    facts = {
        "Version": f"bitmill {version('bitmill')}, llvmlite {version('llvmlite')}",
        "CPU": host.cpu_name(),
        "Target": f"{targets.current().name} (this CPU runs {', '.join(targets.available())})",
        "Threads": bitmill.get_num_threads(),
        "Kernel cache": _contents(cache.folder()),
    }
    for name, fact in facts.items():
        print(terminal.printable(f"{name + ':':<14}{fact}"))


def _contents(folder: Path) -> str:
    sizes = [file.stat().st_size for file in folder.rglob("*") if file.is_file()]
    return f"{folder} ({len(sizes)} files, {sum(sizes) / 1e6:.1f} MB)"
