"""`bitmill info`."""

import math
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

import bitmill
from bitmill.checkpoints import model_cache
from bitmill.cli import terminal
from bitmill.formats.hub import locate
from bitmill.formats.lazy import LazyWeights
from bitmill.formats.weights import open_weights
from bitmill.jit import cache
from bitmill.simd import host, targets
from bitmill.simd.tuning import saved, table


def info(
    path: Annotated[str | None, typer.Argument(help="A model whose tensors to list.", show_default=False)] = None,
) -> None:
    """Show the CPU, the target, the threads and the caches; or a model's tensors."""
    if path is None:
        _show_machine()
    else:
        _show_tensors(open_weights(locate(path)))


def _show_tensors(weights: LazyWeights) -> None:
    shapes = {
        name: weights[name].shape if entry.shape is None else entry.shape for name, entry in weights.entries.items()
    }
    rows = (
        (
            name,
            entry.type,
            " x ".join(map(str, shapes[name])),
            f"{8 * entry.nbytes / max(math.prod(shapes[name]), 1):.2f}",
        )
        for name, entry in weights.entries.items()
    )
    terminal.print_table(("Tensor", "Type", "Shape", "Bits per weight"), rows)
    count = sum(map(math.prod, shapes.values()))
    bits = 8 * weights.nbytes / max(count, 1)
    print(f"{len(shapes)} tensors, {count:,} weights, {weights.nbytes / 1e6:.1f} MB, {bits:.2f} bits per weight")


def _show_machine() -> None:
    facts = {
        "Version": f"bitmill {version('bitmill')}, llvmlite {version('llvmlite')}",
        "CPU": host.cpu_name(),
        "Target": f"{targets.current().name} (this CPU runs {', '.join(targets.available())})",
        "Tuning": _tuning_source(),
        "Threads": bitmill.get_num_threads(),
        "Kernel cache": _contents(cache.folder()),
        "Model cache": _contents(model_cache.folder()),
    }
    for name, fact in facts.items():
        print(terminal.printable(f"{name + ':':<14}{fact}"))


def _tuning_source() -> str:
    own = (host.cpu(), targets.current().full_name)
    if saved.path(*own).is_file():
        return f"measured here, in {saved.path(*own)}"
    row = table.nearest_row(*own)
    source = f"as measured on {row[0]}, target {row[1]}" if row else "the target's defaults"
    return source if row == own else f"{source}. `bitmill bench --tune` measures this CPU."


def _contents(folder: Path) -> str:
    sizes = [file.stat().st_size for file in folder.rglob("*") if file.is_file()]
    return f"{folder} ({len(sizes)} files, {sum(sizes) / 1e6:.1f} MB)"
