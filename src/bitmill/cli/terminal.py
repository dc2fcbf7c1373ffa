"""Printing. Text from users and from model files stays text: no markup, and no escape sequences."""

import json
import math
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table

# Control characters other than tab and newline, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: "" if match[0] == "\r" else "\ufffd", text)


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def note(text: str, style: str = "dim") -> None:
    console(stderr=True).print(printable(text), style=style, soft_wrap=True)


def can_ask() -> bool:
    return bool(sys.stdin and sys.stdin.isatty() and sys.stderr.isatty())


def print_json(content: object) -> None:
    """Prints JSON in ASCII, so no text in it can be a control code."""
    print(json.dumps(content, default=str))


def print_facts(facts: Mapping[str, object]) -> None:
    for name, fact in facts.items():
        print(printable(f"{name + ':':<14}{fact}"))


def rounded(number: float, digits: int = 2) -> str:
    """Rounds to so many significant digits."""
    return f"{float(f'{number:.{digits}g}'):,.10g}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def size(nbytes: float) -> str:
    unit, name = next((each for each in ((1e9, "GB"), (1e6, "MB")) if nbytes >= 0.9995 * each[0]), (1e3, "KB"))
    return f"{rounded(nbytes / unit, 3)} {name}"


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    out = console()
    if not out.is_terminal:
        out.width = 1000
    out.print(table)


@contextmanager
def progress() -> Iterator[Progress]:
    """Bars on a terminal's standard error, and nothing elsewhere."""
    errors = console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
    )
    with Progress(
        *columns,
        console=errors,
        transient=True,
        disable=not errors.is_terminal,
        refresh_per_second=2,
        speed_estimate_period=math.inf,  # A step may take minutes.
    ) as bars:
        yield bars


@contextmanager
def progress_callback() -> Iterator[Callable[[str, int, int], None]]:
    """A bar on a terminal, and a line each minute in a log."""
    with progress() as bars:
        task = bars.add_task("Opening", total=None)
        last_line = time.monotonic()

        def show(what: str, done: int, total: int) -> None:
            nonlocal last_line
            bars.update(task, description=what, completed=done, total=total)
            if bars.disable and time.monotonic() - last_line > 60 and (left := bars.tasks[0].time_remaining):
                note(f"{what}: {done / total:.0%}, about {math.ceil(left / 60)} min left")
                last_line = time.monotonic()

        yield show
