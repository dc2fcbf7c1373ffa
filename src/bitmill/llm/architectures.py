"""Each architecture, as the ways in which it differs from Llama."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from bitmill.llm.settings import Settings


@dataclass(frozen=True)
class Architecture:
    defaults: dict[str, Any] = field(default_factory=dict)  # For entries that config.json leaves out.
    slides: Callable[[Settings, int], bool] = lambda config, layer: False  # Unless layer_types says.
    qk_norm: Literal["head", "whole"] | None = None
    sub_norms: bool = False  # A norm before each block's last projection.
    sinks: bool = False
    clamped_swiglu: bool = False
    multipliers: bool = False  # Reads Granite's four scaling factors.


def _always(config: Settings, layer: int) -> bool:
    return True


def _if_enabled(config: Settings, layer: int) -> bool:
    return bool(config.get("use_sliding_window", bool)) and layer >= config.count("max_window_layers", 28, least=0)


LLAMA_DEFAULTS = {"rope_theta": 10000.0, "rms_norm_eps": 1e-6, "hidden_act": "silu", "norm_topk_prob": True}
_GPT_OSS_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}

# By config.json's model_type.
ARCHITECTURES = {
    "llama": Architecture(),
    "mistral": Architecture({"sliding_window": 4096}, slides=_always),
    "mixtral": Architecture({"rope_theta": 1e6, "rms_norm_eps": 1e-5}, slides=_always),
    "qwen2": Architecture({"sliding_window": 4096}, slides=_if_enabled),
    "qwen3": Architecture({"sliding_window": 4096, "head_dim": 128}, slides=_if_enabled, qk_norm="head"),
    "qwen3_moe": Architecture(
        {"sliding_window": 4096, "norm_topk_prob": False},
        slides=lambda config, layer: bool(config.get("use_sliding_window", bool)),
        qk_norm="head",
    ),
    "olmoe": Architecture({"rms_norm_eps": 1e-5, "norm_topk_prob": False}, qk_norm="whole"),
    "granite": Architecture(multipliers=True),
    "granitemoe": Architecture(multipliers=True),
    "bitnet": Architecture({"rope_theta": 5e5, "rms_norm_eps": 1e-5, "hidden_act": "relu2"}, sub_norms=True),
    "gpt_oss": Architecture(
        {
            "rope_theta": 1.5e5,
            "rms_norm_eps": 1e-5,
            "head_dim": 64,
            "sliding_window": 128,
            "rope_parameters": _GPT_OSS_ROPE,
        },
        slides=lambda config, layer: layer % 2 == 0,
        sinks=True,
        clamped_swiglu=True,
    ),
}
