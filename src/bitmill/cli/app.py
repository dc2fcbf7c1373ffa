"""The commands, and how their errors are shown."""

import io
import signal
import sys
import warnings
from typing import Annotated

import typer

from bitmill.cli import terminal
from bitmill.cli.bench.command import bench
from bitmill.cli.compare import compare
from bitmill.cli.compile import compile
from bitmill.cli.embed import embed
from bitmill.cli.info import info
from bitmill.cli.library import list_models, pull, rm
from bitmill.cli.perplexity import perplexity
from bitmill.cli.quantize import quantize
from bitmill.cli.run import run
from bitmill.cli.running_server import ps, stop
from bitmill.cli.serve import serve

# Rich's tables would clip long flags.
_HELP = {"help_option_names": ["-h", "--help"], "max_content_width": 120}
app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None, context_settings=_HELP)
_COMMANDS = run, serve, ps, stop, embed, pull, list_models, rm, quantize, compare, perplexity, compile, bench, info
for command in _COMMANDS:
    app.command(command.__name__.removesuffix("_models"))(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"bitmill {version('bitmill')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Fast, reproducible 1- to 8-bit neural network weights on ordinary CPUs."""


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: terminal.note(f"Warning: {message}", "yellow")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that partial work is cleaned up.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        app(prog_name="bitmill")
    except (ValueError, TypeError, OSError, MemoryError, RuntimeError) as error:
        terminal.note(f"Error: {str(error) or 'out of memory.'}", "red")
        sys.exit(1)
