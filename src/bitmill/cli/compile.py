"""`bitmill compile`."""

from pathlib import Path
from typing import Annotated

import typer

import bitmill
from bitmill.base.housekeeping import size_of
from bitmill.cli import terminal


def compile(
    file: Annotated[Path, typer.Argument(help="A quantized .onnx file.", show_default=False)],
    output: Annotated[Path, typer.Option("--output", "-o", help="A folder.", show_default=False)],
    kernel: Annotated[
        str | None, typer.Option(help="auto, lut, dot or float.", show_default="by each node's accuracy_level")
    ] = None,
) -> None:
    """Compile an ONNX model for programs that run ONNX Runtime without Python."""
    bitmill.onnx.compile(file.expanduser(), output.expanduser(), kernel=kernel)
    placements = bitmill.onnx.placements()
    ours = sum(bool(each.kernel) for each in placements)
    size = terminal.size(size_of(output.expanduser()))
    terminal.note(f"Wrote {output}: {size}. bitmill runs {ours} of the model's {len(placements)} nodes.")
