"""Puts a benchmark's table into the manual, between the markers that name it."""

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
