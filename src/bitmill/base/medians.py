"""The median of a few numbers. `statistics` has one too, but is slow to import and to call."""

from collections.abc import Collection


def median(numbers: Collection[float]) -> float:
    """Of an even count, it returns the lower of the middle two."""
    return sorted(numbers)[(len(numbers) - 1) // 2]
