"""What the names of a model's GGUF files say of their types, and which of them to take."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath

from bitmill.base.memory import room_for_weights

_TYPE = re.compile(
    r"(.*?)[-_.]?((?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]+)*|MXFP4(?:_MOE)?|NVFP4|BF16|FP?16|FP?32))"
    r"(?:[-.]imat(?:rix)?)?(?:-\d{5}-of-\d{5})?\.gguf",
    re.IGNORECASE,
)
# About 4 bits lose little, and decode fastest of all that do. Wider types come before narrower ones.
_PREFERRED = (
    *("Q4_K_M", "UD-Q4_K_M", "UD-Q4_K_XL", "Q4_K", "Q4_K_S", "IQ4_XS", "IQ4_NL", "Q4_0", "MXFP4", "MXFP4_MOE", "Q4_1"),
    *("Q5_K_M", "Q5_K_S", "Q5_0", "Q6_K", "Q8_0"),
)


def gguf_type(file: str) -> str | None:
    """Returns the quantization type that a file's name states."""
    match = _TYPE.fullmatch(PurePosixPath(file).name)
    return match[2].upper() if match else None


def model_of(file: str) -> str:
    """Returns a file's name without its type and its part's number, in lower case."""
    match = _TYPE.fullmatch(file)
    return (match[1] if match else PurePosixPath(file).stem).lower()


def most_sensible(sizes: Mapping[str, int]) -> str | None:
    """Picks among a model's GGUF files: a common type that fits in memory, else the largest that does, else the
    smallest.
    """
    matches = [_TYPE.fullmatch(PurePosixPath(file).name) for file in sizes]
    if not all(matches) or len({match[1].lower() for match in matches if match}) != 1:
        return None  # They may be different models.
    fitting = sorted((file for file in sizes if sizes[file] <= room_for_weights()), key=lambda file: -sizes[file])
    default = (file for type in _PREFERRED for file in fitting if gguf_type(file) == type)
    return next(default, fitting[0] if fitting else min(sizes, key=sizes.__getitem__))
