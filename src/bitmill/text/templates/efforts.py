"""Each template has its own words for how hard to think. An effort becomes the nearest one that it takes."""

import re
from collections.abc import Callable

LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_USUAL = ("low", "medium", "high")  # A template may just print these, and so name none.


def nearest_effort(effort: str, source: str, renders: Callable[[str], bool]) -> str:
    """Of two that are equally near, the higher wins."""
    named = set(re.findall(r"""["'](\w+)["']""", source))
    place = LEVELS.index(effort)
    known = [level for level in reversed(LEVELS) if level in _USUAL or level in named]
    by_distance = sorted(known, key=lambda level: abs(LEVELS.index(level) - place))
    return next(filter(renders, by_distance), effort)
