"""The `bitmill` command."""

import sys

import typer

from bitmill.cli import terminal
from bitmill.cli.bench import bench
from bitmill.cli.info import info

app = typer.Typer(
    help="Fast, reproducible 1- to 8-bit neural network weights on ordinary CPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (bench, info):
    app.command()(command)


def main() -> None:
    try:
        app()
    except (ValueError, TypeError, OSError, MemoryError) as error:
        terminal.note(f"Error: {str(error) or 'out of memory.'}", "red")
        sys.exit(1)
