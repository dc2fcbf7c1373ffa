"""The `bitmill` command."""

import io
import signal
import sys
import warnings

import typer

from bitmill.cli import terminal
from bitmill.cli.bench import bench
from bitmill.cli.info import info
from bitmill.cli.perplexity import perplexity
from bitmill.cli.quantize import quantize
from bitmill.cli.run import run

app = typer.Typer(
    help="Fast, reproducible 1- to 8-bit neural network weights on ordinary CPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (run, quantize, perplexity, bench, info):
    app.command()(command)


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: terminal.note(f"Warning: {message}", "yellow")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that partial work is cleaned up.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        app()
    except (ValueError, TypeError, OSError, MemoryError, RuntimeError) as error:
        terminal.note(f"Error: {str(error) or 'out of memory.'}", "red")
        sys.exit(1)
