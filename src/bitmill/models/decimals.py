"""Powers and logarithms in decimal arithmetic, whose bits do not depend on the CPU or the C library."""

import decimal

_CONTEXT = decimal.Context(prec=25, rounding=decimal.ROUND_HALF_EVEN, traps=[])


def log(x: float) -> float:
    return float(_CONTEXT.ln(_CONTEXT.create_decimal_from_float(x)))


def exp(x: float) -> float:
    return float(_CONTEXT.exp(_CONTEXT.create_decimal_from_float(x)))
