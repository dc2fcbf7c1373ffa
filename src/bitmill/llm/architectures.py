"""Each architecture, as the ways in which it differs from Llama."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from bitmill.formats.settings import Settings


def _never(config: Settings, layer: int) -> bool:
    return False


def _always(config: Settings, layer: int) -> bool:
    return True


def _every_other(config: Settings, layer: int) -> bool:
    return layer % 2 == 0


def _all_if_enabled(config: Settings, layer: int) -> bool:
    config.allow("sliding_window max_window_layers")
    return bool(config.get("use_sliding_window", bool))


def _if_enabled(config: Settings, layer: int) -> bool:
    return _all_if_enabled(config, layer) and layer >= config.count("max_window_layers", 28, least=0)


@dataclass(frozen=True)
class Architecture:
    defaults: dict[str, Any] = field(default_factory=dict)  # For entries that config.json leaves out.
    slides: Callable[[Settings, int], bool] = _never  # Unless layer_types says.
    qk_norm: Literal["head", "whole"] | None = None
    sub_norms: bool = False  # A norm before each block's last projection.
    sinks: bool = False
    clamped_swiglu: bool = False
    multipliers: bool = False  # Reads Granite's four scaling factors.
    clips: bool = False  # Reads clip_qkv.
    gguf_names: tuple[str, ...] = ()  # Its general.architecture, unless it goes as another's.
    gguf_config: dict[str, Any] = field(default_factory=dict)  # What config.json would say, and the metadata does not.
    gguf_pairs_rows: bool = False  # The two dimensions that RoPE turns lie side by side, not half a head apart.


LLAMA_DEFAULTS = {"rope_theta": 10000.0, "rms_norm_eps": 1e-6, "hidden_act": "silu", "norm_topk_prob": True}
_GPT_OSS_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}

# By config.json's model_type.
ARCHITECTURES = {
    "llama": Architecture(gguf_names=("llama", "mistral3"), gguf_pairs_rows=True),
    "mistral": Architecture({"sliding_window": 4096}, slides=_always),
    "mixtral": Architecture({"rope_theta": 1e6, "rms_norm_eps": 1e-5}, slides=_always),
    "qwen2": Architecture({"sliding_window": 4096}, slides=_if_enabled, gguf_names=("qwen2",)),
    "qwen3": Architecture(
        {"sliding_window": 4096, "head_dim": 128}, slides=_if_enabled, qk_norm="head", gguf_names=("qwen3",)
    ),
    "qwen3_moe": Architecture(
        {"sliding_window": 4096, "norm_topk_prob": False},
        slides=_all_if_enabled,
        qk_norm="head",
        gguf_names=("qwen3moe",),
        gguf_config={"norm_topk_prob": True},
    ),
    "olmoe": Architecture(
        {"rms_norm_eps": 1e-5, "norm_topk_prob": False}, qk_norm="whole", clips=True, gguf_names=("olmoe",)
    ),
    "granite": Architecture(multipliers=True, gguf_names=("granite",), gguf_pairs_rows=True),
    "granitemoe": Architecture(multipliers=True, gguf_names=("granitemoe",), gguf_pairs_rows=True),
    "bitnet": Architecture(
        {"rope_theta": 5e5, "rms_norm_eps": 1e-5, "hidden_act": "relu2"},
        sub_norms=True,
        gguf_names=("bitnet-b1.58", "bitnet-25"),
    ),
    "gpt_oss": Architecture(
        {
            "rope_theta": 1.5e5,
            "rms_norm_eps": 1e-5,
            "head_dim": 64,
            "sliding_window": 128,
            "rope_parameters": _GPT_OSS_ROPE,
        },
        slides=_every_other,
        sinks=True,
        clamped_swiglu=True,
        gguf_names=("gpt-oss",),
    ),
}
