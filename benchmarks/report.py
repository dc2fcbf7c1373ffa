"""Puts a benchmark's table into the manual, between the markers that name it."""

import argparse
import datetime
import re
from importlib.metadata import version
from pathlib import Path

from bitmill.simd import host, targets

DOCS = Path(__file__).parent.parent / "docs"


def table(rows):
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def setting(*peers):
    versions = ", ".join(f"{peer} {version(peer)}" for peer in peers)
    return f"Measured on {host.cpu_name()}, target `{targets.current().name}`, {datetime.date.today()}; {versions}."


def publish(name, text, page="benchmarks.md"):
    path = DOCS / page
    pattern = re.compile(f"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    updated, found = pattern.subn(lambda match: f"{match[1]}{text}\n{match[2]}", path.read_text(encoding="utf-8"))
    assert found == 1, f"{page} has no place for {name}"
    path.write_text(updated, encoding="utf-8")


def save(figure, name):
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(DOCS / name, metadata={"Date": None})


def parser(description):
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--write", action="store_true", help="update the manual")
    return made


def deliver(name, rows, peer, write):
    """Prints a table's rows as they come, and returns them."""
    rows = list(printed(rows))
    if write:
        publish(name, f"{table(rows)}\n\n{setting(peer)}")
    return rows


def run(description, prefix, sections, peer, charts=None):
    """The command line of a script whose sections each yield the rows of one table."""
    by_name = {section.__name__: section for section in sections}
    command = parser(description)
    command.add_argument("sections", nargs="*", help=", ".join(by_name))
    arguments = command.parse_args()
    for name in arguments.sections or by_name:
        rows = deliver(f"{prefix} {name}", by_name[name](), peer, arguments.write)
        if arguments.write and name in (charts or {}):
            charts[name](rows)


def printed(rows):
    for index, row in enumerate(rows):
        if index == 0:
            print(*row, sep=" | ")
        print(*row.values(), sep=" | ", flush=True)
        yield row
