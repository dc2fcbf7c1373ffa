"""How fast each pair of a head's dimensions rotates with position, by a model's config.

YaRN's ramp and mscale follow its reference code, in jquesnelle/yarn.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitmill.base.config import Config
from bitmill.graph.operations import Rope
from bitmill.models.decimals import exp, log

Angles = NDArray[np.float64]
_AXES = 3


class _Scaled(NamedTuple):
    frequencies: Angles
    amplitude: float = 1


def yarn_context(config: Config, stated: int) -> int:
    """Returns the context, which YaRN extends by its factor even where the config still states the old one."""
    rope = config.entries.get("rope_scaling") or config.entries.get("rope_parameters")
    rope = Config(config.source, rope.get("full_attention", rope) if isinstance(rope, dict) else {})
    if scaling_of(rope) != "yarn" or "original_max_position_embeddings" not in rope:
        return stated
    original = rope.count("original_max_position_embeddings")
    return stated if stated < original else max(stated, int(original * rope.number("factor", 1)))


def rope_settings(config: Config, context: int) -> Config:
    """RoPE's own section, with what older files say beside it."""
    parameters = config.section("rope_parameters")
    scaling = config.section("rope_scaling")
    inherited = {
        "rope_theta": parameters.get("rope_theta", (int, float), config.get("rope_theta", (int, float))),
        "partial_rotary_factor": config.number("partial_rotary_factor", 1, maximum=1),
        "original_max_position_embeddings": config.count("original_max_position_embeddings", context),
        "max_position_embeddings": context,
    }
    return (scaling if scaling.entries else parameters).with_defaults(inherited)


def rope_by_layer_type(config: Config, layer_type: str, head_size: int, context: int, default: dict[str, Any]) -> Rope:
    """Returns one type of layer's RoPE. In older files, `rope_scaling` does not apply to the sliding layers."""
    both = config.section("rope_parameters")
    stated = both.get(layer_type, dict, {})
    both.allow("full_attention sliding_attention")
    both.finish()
    config.require("partial_rotary_factor", 1)
    is_full = layer_type == "full_attention"
    theta = config.get("rope_theta" if is_full else "rope_local_base_freq", (int, float), default["rope_theta"])
    entries = (stated | config.get("rope_scaling", dict, {}) if is_full else stated) or default
    own = Config(config.source, {"rope_parameters": default | {"rope_theta": theta} if entries is default else entries})
    return read_rope(rope_settings(own.with_defaults({"rope_theta": theta}), context), head_size)


def scaling_of(rope: Config) -> str:
    return str(rope.get("rope_type", str, rope.get("type", str, "default")))


def read_rope(rope: Config, head_size: int, *, may_be_partial: bool = False) -> Rope:
    kind = scaling_of(rope)
    if kind not in _SCALINGS or any(isinstance(value, dict) for value in rope.entries.values()):
        raise rope.refuse(
            f"the RoPE scaling {kind!r} is unknown. bitmill has {', '.join(_SCALINGS)}, alike in all layers."
        )
    share = 1 if kind == "proportional" else rope.number("partial_rotary_factor", maximum=1)
    if share != 1 and not may_be_partial:
        raise rope.refuse("this architecture has no RoPE on only a part of each head (partial_rotary_factor).")
    if (rope_dimensions := int(head_size * share + 1e-6)) % 2 or not rope_dimensions:
        raise rope.refuse(
            f"partial_rotary_factor leaves {rope_dimensions} of a head's dimensions, which are not pairs."
        )
    log_base = log(rope.number("rope_theta", minimum=2))
    plain = np.array([exp(-log_base * dimension / rope_dimensions) for dimension in range(0, rope_dimensions, 2)])
    if "frequency_divisors" in rope:  # GGUF's rope_freqs.
        plain /= _divisors(rope, "frequency_divisors", len(plain))
    frequencies, amplitude = _SCALINGS[kind](rope, plain)
    amplitude *= rope.number("amplitude_factor", 1)  # GGUF's attn_factor.
    rope.allow("factor original_max_position_embeddings truncate finetuned")  # In the scalings that do not read them.
    rope.allow("attn_factor")  # vLLM's. Neither transformers nor llama.cpp applies it.
    rope.finish()
    return Rope(head_size, tuple(frequencies.tolist()), amplitude, settings={**rope.defaults, **rope.entries})


def read_mrope(rope: Config, head_size: int, sections: list[int], *, interleaved: bool) -> Rope:
    """M-RoPE: each pair follows time, height or width. So many follow each, unless the file says. In text all agree."""
    counts = rope.several("mrope_section", int) or sections
    if len(counts) != _AXES or min(counts) < 0:
        raise rope.refuse(f"mrope_section must be {_AXES} numbers of pairs.")
    rope.allow("mrope_interleaved")
    plain = read_rope(rope, head_size, may_be_partial=True)
    pairs = range(len(plain.frequencies))
    if interleaved:
        axes = [pair % _AXES if pair < _AXES * counts[pair % _AXES] else 0 for pair in pairs]
    else:
        axes = [(pair >= counts[0]) + (pair >= counts[0] + counts[1]) for pair in pairs]
    return replace(plain, axes=tuple(axes))


def mrope_from_gguf(keys: Config, config: dict[str, Any]) -> dict[str, Any]:
    return {
        "rope_scaling": config["rope_scaling"] | {"mrope_section": keys.several("rope.dimension_sections", int)[:3]}
    }


def mrope_to_gguf(rope: Rope) -> dict[str, Any]:
    sections = rope.settings.get("mrope_section") or [rope.axes.count(axis) for axis in range(_AXES)]
    return {"rope.dimension_sections": [*sections, 0]}


def mscale(rope: Config, weight: float) -> float:
    """YaRN's."""
    return 1 + weight * log(max(rope.number("factor", 1), 1)) / 10


def _divisors(rope: Config, key: str, count: int) -> Angles:
    divisors = rope.get(key, list, [])
    if len(divisors) != count or not all(isinstance(each, int | float) and 1e-6 < each < 1e31 for each in divisors):
        name = "rope_freqs" if key == "frequency_divisors" else key
        raise rope.refuse(f"{name} must hold {count} positive numbers.")
    return np.array(divisors, np.float64)


def _blend(plain: Angles, factor: float, slowed_share: Angles) -> Angles:
    blended: Angles = plain * (1 + slowed_share.clip(0, 1) * (1 / factor - 1))
    return blended


def _llama3(rope: Config, plain: Angles) -> _Scaled:
    """Pairs that rotate only a few times within the trained context are slowed."""
    rotations = plain * rope.count("original_max_position_embeddings") / math.tau
    few = rope.number("low_freq_factor")
    many = rope.number("high_freq_factor")
    return _Scaled(_blend(plain, rope.number("factor"), (many - rotations) / max(many - few, 1e-9)))


def _yarn(rope: Config, plain: Angles) -> _Scaled:
    """YaRN blends as `_llama3` does, but linearly in the pair's index, and scales attention by its mscale."""
    factor = rope.number("factor")
    trained = rope.count("original_max_position_embeddings")
    fast, slow = (
        len(plain) * log(trained / rope.number(key, rotations) / math.tau) / log(rope.number("rope_theta"))
        for key, rotations in (("beta_fast", 32), ("beta_slow", 1))
    )
    if rope.get("truncate", bool, True):
        fast = math.floor(fast)
        slow = math.ceil(slow)
    fast = max(fast, 0)
    slow = min(slow, 2 * len(plain) - 1)
    weights = [rope.number(key, 0, minimum=0) for key in ("mscale", "mscale_all_dim")]
    amplitude = mscale(rope, weights[0]) / mscale(rope, weights[1]) if all(weights) else mscale(rope, 1)
    slowed = (np.arange(len(plain), dtype=np.float64) - fast) / (slow - fast or 0.001)
    return _Scaled(_blend(plain, factor, slowed), rope.number("attention_factor", amplitude))


def _proportional(rope: Config, plain: Angles) -> _Scaled:
    """Only the fastest pairs rotate."""
    rotating_pairs = int(rope.number("partial_rotary_factor", maximum=1) * len(plain))
    return _Scaled(np.where(np.arange(len(plain)) < rotating_pairs, plain / rope.number("factor", 1), 0))


def _long(rope: Config, plain: Angles) -> _Scaled:
    """One set of factors serves all positions, so that a token's bits do not depend on how long its text becomes."""
    trained = rope.count("original_max_position_embeddings", minimum=2)
    factor = rope.number("factor", rope.count("max_position_embeddings") / trained)
    amplitude = rope.number("attention_factor", math.sqrt(1 + log(max(factor, 1)) / log(trained)))
    rope.allow("long_factor")
    key = "short_factor" if "short_factor" in rope else "long_factor"
    return _Scaled(plain / _divisors(rope, key, len(plain)), amplitude)


_SCALINGS: dict[str, Callable[[Config, Angles], _Scaled]] = {
    "default": lambda rope, plain: _Scaled(plain),
    "mrope": lambda rope, plain: _Scaled(plain),
    "linear": lambda rope, plain: _Scaled(plain / rope.number("factor")),
    "dynamic": lambda rope, plain: _Scaled(plain),  # It changes nothing within the context, which is as far as we go.
    "llama3": _llama3,
    "yarn": _yarn,
    "proportional": _proportional,
    "longrope": _long,
}
