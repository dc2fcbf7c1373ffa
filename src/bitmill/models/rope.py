"""How fast each pair of a head's dimensions turns with position, by a model's settings.

Powers and logarithms are taken in decimal arithmetic, whose bits do not depend on the CPU or the C library.
"""

import decimal
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from bitmill.formats.settings import Settings
from bitmill.graph.operations import Rope

Angles = NDArray[np.float64]
_DECIMAL = decimal.Context(prec=25, rounding=decimal.ROUND_HALF_EVEN)


def _log(x: float) -> float:
    return float(_DECIMAL.ln(_DECIMAL.create_decimal_from_float(x)))


def _exp(x: float) -> float:
    return float(_DECIMAL.exp(_DECIMAL.create_decimal_from_float(x)))


def _rope(frequencies: Angles, amplitude: float = 1) -> Rope:
    return Rope(tuple(frequencies.tolist()), amplitude)


def read_rope(config: Settings, head_size: int, context: int) -> Rope:
    parameters = config.section("rope_parameters")
    scaling = config.section("rope_scaling")
    own = scaling if scaling.entries else parameters
    inherited = {
        "rope_theta": parameters.get("rope_theta", (int, float), config.get("rope_theta", (int, float))),
        "partial_rotary_factor": config.number("partial_rotary_factor", 1),
        "original_max_position_embeddings": config.count("original_max_position_embeddings", context),
    }
    rope = own.with_defaults(inherited)
    kind = rope.get("rope_type", str, rope.get("type", str, "default"))
    if kind not in _SCALINGS or any(isinstance(value, dict) for value in own.entries.values()):
        raise rope.refuse(
            f"the RoPE scaling {kind!r} is unknown. bitmill has {', '.join(_SCALINGS)}, alike in all layers."
        )
    if rope.number("partial_rotary_factor") != 1:
        raise rope.refuse("RoPE on only a part of each head (partial_rotary_factor) is not supported.")
    log_base = _log(rope.number("rope_theta", least=2))
    plain = np.array([_exp(-log_base * dimension / head_size) for dimension in range(0, head_size, 2)])
    divisors = rope.get("frequency_divisors", list, [1.0] * len(plain))  # GGUF's rope_freqs.
    if len(divisors) != len(plain) or not all(isinstance(d, float) and 1e-6 < d < 1e30 for d in divisors):
        raise rope.refuse(f"rope_freqs must hold {len(plain)} positive numbers.")
    scaled = _SCALINGS[kind](rope, plain / np.array(divisors))
    amplitude = scaled.amplitude * rope.number("amplitude_factor", 1)  # GGUF's attn_factor.
    rope.allow("factor original_max_position_embeddings truncate finetuned")  # In the scalings that do not read them.
    rope.finish()
    return Rope(scaled.frequencies, amplitude)


def _blend(plain: Angles, factor: float, slowed_share: Angles) -> Angles:
    blended: Angles = plain * (1 + slowed_share.clip(0, 1) * (1 / factor - 1))
    return blended


def _llama3(rope: Settings, plain: Angles) -> Rope:
    """Pairs that turn only a few times within the trained context are slowed."""
    turns = plain * rope.count("original_max_position_embeddings") / math.tau
    few = rope.number("low_freq_factor")
    many = rope.number("high_freq_factor")
    return _rope(_blend(plain, rope.number("factor"), (many - turns) / max(many - few, 1e-9)))


def _yarn(rope: Settings, plain: Angles) -> Rope:
    """As `_llama3`, but the blend is linear in the pair's index, and attention is sharpened."""
    factor = rope.number("factor")
    trained = rope.count("original_max_position_embeddings")
    fast, slow = (
        len(plain) * _log(trained / rope.number(key, turns) / math.tau) / _log(rope.number("rope_theta"))
        for key, turns in (("beta_fast", 32), ("beta_slow", 1))
    )
    if rope.get("truncate", bool, True):
        fast = math.floor(fast)
        slow = math.ceil(slow)
    fast = max(fast, 0)
    slow = min(slow, 2 * len(plain) - 1)

    def sharpening(weight: float) -> float:
        return 1 + weight * _log(max(factor, 1)) / 10

    weights = [rope.number(key, 0, least=0) for key in ("mscale", "mscale_all_dim")]
    amplitude = sharpening(weights[0]) / sharpening(weights[1]) if all(weights) else sharpening(1)
    slowed = (np.arange(len(plain), dtype=np.float64) - fast) / (slow - fast or 0.001)
    return _rope(_blend(plain, factor, slowed), rope.number("attention_factor", amplitude))


_SCALINGS: dict[str, Callable[[Settings, Angles], Rope]] = {
    "default": lambda rope, plain: _rope(plain),
    "linear": lambda rope, plain: _rope(plain / rope.number("factor")),
    "dynamic": lambda rope, plain: _rope(plain),  # It changes nothing within the context, which is as far as we go.
    "llama3": _llama3,
    "yarn": _yarn,
}
