"""Keeps each benchmark's table as a file in `results`, with the latest run on each CPU."""

import argparse
import csv
import datetime
from importlib.metadata import version
from pathlib import Path

from bitmill.simd import host, targets

RESULTS = Path(__file__).with_name("results")


def _path(name):
    return RESULTS / f"{name.replace(' ', '-').replace('_', '-')}.csv"


def read(name):
    with _path(name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write(name, rows, peer):
    machine = {"CPU": host.cpu(), "Target": targets.current().name}
    stamp = machine | {"Date": datetime.date.today(), "Versions": f"{peer} {version(peer)}"}
    others = [row for row in read(name) if not row.items() >= machine.items()] if _path(name).exists() else []
    with _path(name).open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0] | stamp), lineterminator="\n", extrasaction="ignore")
        writer.writeheader()
        writer.writerows([*(row | stamp for row in rows), *others])


def parser(description):
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--write", action="store_true", help="update the results; summary.py then updates the manual")
    return made


def arguments_with_peers(description, *names):
    """Parses the named positional arguments, and the paths of llama.cpp's program and of ik_llama.cpp's."""
    command = parser(description)
    for name in names:
        command.add_argument(name)
    command.add_argument("--peer", required=True)
    command.add_argument("--ik")
    return command.parse_args()


def deliver(name, rows, peer, is_kept):
    """Prints a table's rows as they come."""
    rows = list(printed(rows))
    if is_kept:
        write(name, rows, peer)


def run(description, prefix, sections, peer):
    """The command line of a script whose sections each yield the rows of one table."""
    by_name = {section.__name__: section for section in sections}
    command = parser(description)
    command.add_argument("sections", nargs="*", help=", ".join(by_name))
    arguments = command.parse_args()
    for name in arguments.sections or by_name:
        deliver(f"{prefix} {name}", by_name[name](), peer, arguments.write)


def printed(rows):
    for index, row in enumerate(rows):
        if index == 0:
            print(*row, sep=" | ")
        print(*row.values(), sep=" | ", flush=True)
        yield row
