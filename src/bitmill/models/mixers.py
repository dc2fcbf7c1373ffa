"""The recurrent blocks that take the place of attention: gated DeltaNet and Mamba-2."""

import math
from dataclasses import dataclass
from typing import Any

from bitmill.base import checks
from bitmill.base.config import Config
from bitmill.graph.operations import Rows
from bitmill.graph.recording import Graph
from bitmill.kernels.recurrent.scan import ScanHeads
from bitmill.models.family import Names

MAX_TAPS = 32
_LARGEST_STATE = 1 << 26  # Floats in one layer.

MIXER: Names = {
    r"(?:linear_attn|mamba|mixer)\.in_proj(?:_qkv)?": "mixer_in",
    r"(?:linear_attn|mamba|mixer)\.conv1d": "conv",
    r"(?:linear_attn|mamba|mixer)\.dt": "time_step",
    r"(?:linear_attn|mamba|mixer)\.A_log": "rates",
    r"(?:mamba|mixer)\.D": "skips",
    r"(?:linear_attn|mamba|mixer)\.norm": "mixer_norm",
    r"(?:linear_attn|mamba|mixer)\.out_proj": "mixer_out",
}
GGUF_MIXER: Names = {
    "ssm_in": "mixer_in",
    "ssm_conv1d": "conv",
    "ssm_dt": "time_step",
    "ssm_a": "rates",
    "ssm_d": "skips",
    "ssm_norm": "mixer_norm",
    "ssm_out": "mixer_out",
}


@dataclass(frozen=True)
class DeltaNet:
    heads: ScanHeads
    taps: int
    gate: str  # The function of the output's gate.

    def __call__(self, g: Graph, x: Rows) -> Rows:
        heads = self.heads
        qkv, z, a, b = (g.linear(x, name) for name in ("mixer_in", "mixer_gate", "alpha", "beta"))
        keys = heads.key_heads * heads.key_size
        qkv = g.convolve(qkv, "conv", taps=self.taps, function="silu")
        q, k, v = g.split(qkv, keys, keys, heads.value_heads * heads.value_size)
        size = heads.key_size
        q = g.rms_norm(q, None, group=size, epsilon=1e-6 / size, scale=1 / size)
        k = g.rms_norm(k, None, group=size, epsilon=1e-6 / size, scale=size**-0.5)  # To a length of 1.
        y = g.rms_norm(g.delta_net(q, k, v, a, b, heads), "mixer_norm", group=heads.value_size)
        return g.linear(g.gate(y, z, self.gate), "mixer_out")


@dataclass(frozen=True)
class Mamba:
    heads: ScanHeads
    taps: int
    limits: tuple[float, float]

    def __call__(self, g: Graph, x: Rows) -> Rows:
        heads = self.heads
        inner = heads.value_heads * heads.value_size
        keys = heads.key_heads * heads.key_size
        z, xbc, dt = g.split(g.linear(x, "mixer_in"), inner, inner + 2 * keys, heads.value_heads)
        x, b, c = g.split(g.convolve(xbc, "conv", taps=self.taps, function="silu"), inner, keys, keys)
        y = g.gate(g.mamba(x, b, c, dt, heads, self.limits), z, "silu")
        return g.linear(g.rms_norm(y, "mixer_norm", groups=heads.key_heads), "mixer_out")

    @property
    def gguf_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"rates": (-1, 1), "skips": (-1, 1), "mixer_norm": (self.heads.key_heads, -1)}


def read_scan_heads(config: Config, *keys: str, tiled: bool = False) -> ScanHeads:
    """The keys give the number of key heads and of value heads, and the size of each."""
    key_heads, value_heads, key_size, value_size = (config.count(key, maximum=checks.MAX_INPUTS) for key in keys)
    if value_heads % key_heads or key_size % 2:
        raise config.refuse(f"{keys[0]} must divide {keys[1]}, and {keys[2]} must be even.")
    if value_heads * key_size * value_size > _LARGEST_STATE:
        raise config.refuse(f"{', '.join(keys[1:])} give a layer's state over {_LARGEST_STATE:,} numbers.")
    return ScanHeads(key_heads, value_heads, key_size, value_size, tiled)


def scan_from_gguf(keys: Config, *names: str) -> dict[str, Any]:
    """Reads a scan's settings from GGUF, by the names that `read_scan_heads` is given, and then that of the number of
    taps.
    """
    heads = keys.count("ssm.time_step_rank")
    sizes = (keys.count("ssm.state_size"), keys.count("ssm.inner_size") // heads)
    return dict(zip(names, (keys.count("ssm.group_count"), heads, *sizes, keys.count("ssm.conv_kernel")), strict=True))


def scan_to_gguf(heads: ScanHeads, taps: int) -> dict[str, Any]:
    sizes = {"group_count": heads.key_heads, "time_step_rank": heads.value_heads, "state_size": heads.key_size}
    sizes |= {"inner_size": heads.value_heads * heads.value_size, "conv_kernel": taps}
    return {f"ssm.{key}": value for key, value in sizes.items()}


def read_dt_limits(config: Config, key: str = "time_step_limit") -> tuple[float, float]:
    stated = config.get(key, list, [0, math.inf])
    match [math.inf if each == {"__float__": "Infinity"} else each for each in stated]:
        case [int() | float() as shortest, int() | float() as longest] if 0 <= shortest <= longest:
            return shortest, longest
    raise config.refuse(f"{key} must be two numbers in order, not {stated!r:.80}.")
