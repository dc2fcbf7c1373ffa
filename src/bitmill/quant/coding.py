"""What a weight's code stands for."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Coding:
    name: int | str
    width: int  # Bits that a code takes.
    top: int  # The largest code.
    zero: float  # The default zero point.


def _integers(width: int) -> Coding:
    return Coding(width, width, top=2**width - 1, zero=2 ** (width - 1) if width > 1 else 0.5)


TERNARY = Coding("ternary", 2, top=2, zero=1)
CODINGS = {coding.name: coding for coding in (*map(_integers, range(1, 9)), TERNARY)}


def coding_for(bits: Any) -> Coding:
    known = not isinstance(bits, bool) and (isinstance(bits, str) or hasattr(bits, "__index__"))
    if not known or bits not in CODINGS:
        names = ", ".join(repr(name) for name in CODINGS if isinstance(name, str))
        raise ValueError(f"bits must be an integer from 1 to 8, or one of {names}, not {bits!r}.")
    return CODINGS[bits]
