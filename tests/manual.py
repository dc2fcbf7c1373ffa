"""Runs the manual's examples."""

import re
from pathlib import Path


def examples(page):
    text = (Path(__file__).parent.parent / page).read_text(encoding="utf-8")
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def run(*blocks):
    """Returns the names that they leave behind."""
    names = {}
    for block in blocks:
        exec(block, names)
    return names
