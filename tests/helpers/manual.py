"""Runs the manual's examples."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", "CONTRIBUTING.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def examples(page, language="python", model=None):
    """A tiny `model` may stand in for the one that would be downloaded."""
    blocks = re.findall(rf"```{language}\n(.*?)```", text_of(page), re.DOTALL)
    return [re.sub(r'"HuggingFaceTB/[\w-]+"', lambda _: repr(str(model)), each) for each in blocks] if model else blocks


def run(*blocks):
    """Returns the names that they leave behind."""
    names = {}
    for block in blocks:
        exec(block, names)
    return names
