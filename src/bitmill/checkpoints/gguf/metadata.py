"""A GGUF file's keys, as the config.json that would say the same. Their meanings are llama.cpp's."""

from typing import Any

from bitmill.base.config import Config
from bitmill.checkpoints.gguf.companions import HADAMARD
from bitmill.models import FAMILIES, family_named, unknown_architecture
from bitmill.models.transformers_keys import FROM_GGUF

_DESCRIPTIONS = """
    name author version organization finetune basename description quantized_by size_label license* url doi uuid
    repo_url source.* base_model.* dataset* tags languages parameter_count quantization_version file_type alignment
    tensor_extra.*
"""
_BOOKKEEPING = "split.* quantize.* training.* mradermacher.* nicoboss.* unsloth.*"
_APPLIED_ON_READING = f"{HADAMARD}*"
# The tensors' shapes show these, or nothing that bitmill runs has a use for them.
_HARMLESS = """
    vocab_size feed_forward_length expert_feed_forward_length expert_shared_feed_forward_length expert_count
    expert_group_used_count attention.layer_norm_epsilon rope.scaling.finetuned
"""
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "tensor_data_layout": ("Meta AI original pth",),
    "expert_gating_func": (1,),  # Softmax.
    "rope.scaling.yarn_ext_factor": (-1, 1),
    **dict.fromkeys(("expert_weights_scale", "expert_group_count"), (0, 1)),
    **dict.fromkeys(("use_parallel_residual", "expert_shared_count"), (0,)),
    **dict.fromkeys(("attention.max_alibi_bias", "attention.temperature_scale", "attention.clamp_kqv"), (0,)),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "attention.scale"), (0,)),
    **dict.fromkeys(("embedding_scale", "residual_scale", "logit_scale"), (0, 1)),
}
_YARN = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_log_multiplier": "mscale_all_dim",
}
_NUMBER = (int, float)
_POOLINGS = {1: "mean", 2: "cls", 3: "lasttoken"}
_RANKS = 4


def model_type_of(metadata: Config) -> str:
    known = {name: model_type for model_type in FAMILIES for name in family_named(model_type).gguf_architectures}
    if (name := metadata.get("general.architecture", str)) not in known:
        raise unknown_architecture(name)
    return known[name]


def mtp_layers(metadata: Config) -> int:
    return _own_keys(metadata).count("nextn_predict_layers", 0, minimum=0, maximum=16)


def config_of(metadata: Config, of_rope: dict[str, list[float]]) -> dict[str, Any]:
    """`of_rope` has the settings that the file keeps as tensors."""
    model_type = model_type_of(metadata)
    family = family_named(model_type)
    own = _own_keys(metadata)
    hidden_size = own.count("embedding_length")
    heads = _in_every_layer(own, "attention.head_count")
    head_size = own.count("attention.key_length", hidden_size // (heads or 1))
    config = {
        "model_type": model_type,
        FROM_GGUF: True,
        "hidden_size": hidden_size,
        "num_hidden_layers": own.count("block_count") - mtp_layers(metadata),
        "max_position_embeddings": own.get("context_length", int),
        "num_attention_heads": heads,
        "num_key_value_heads": None if family.gguf_varies_heads else _in_every_layer(own, "attention.head_count_kv"),
        "head_dim": head_size,
        "num_experts_per_tok": _in_every_layer(own, "expert_used_count"),
        "norm_topk_prob": own.get("expert_weights_norm", bool),
        "rms_norm_eps": own.get("attention.layer_norm_rms_epsilon", _NUMBER),
        "hidden_act": own.get("hidden_activation", str),
        "sliding_window": own.get("attention.sliding_window", int) or None,
        "rope_theta": own.get("rope.freq_base", _NUMBER),
        "partial_rotary_factor": own.count("rope.dimension_count", head_size) / head_size,
        "rope_scaling": _rope_scaling(own) | of_rope,
        "sentence_embedding": _pooling(own),
    }
    config = _stated(config)
    config = _stated(config | family.from_gguf(own, config))

    own.allow(_HARMLESS)
    own.require("attention.value_length", head_size)
    for key, values in _NEUTRAL.items():
        own.require(key, *values)
    metadata.within("general.").allow(_DESCRIPTIONS)
    metadata.require("general.type", "model")
    metadata.allow(f"{_BOOKKEEPING} {_APPLIED_ON_READING}")
    return config


def _own_keys(metadata: Config) -> Config:
    return metadata.within(f"{metadata.get('general.architecture', str)}.")


def _pooling(own: Config) -> dict[str, Any] | None:
    """The file does not say whether to normalize. llama.cpp does."""
    number = own.count("pooling_type", 0, minimum=0, maximum=_RANKS)
    return {"pooling_mode": [_POOLINGS[number]], "normalize": True} if number in _POOLINGS else None


def _stated(entries: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if value is not None}


def _in_every_layer(own: Config, key: str) -> int | None:
    """Reads a setting that may be listed by layer, and must be the same in every layer that has one."""
    counts = set(own.several(key, int)) - {0}
    if len(counts) > 1:
        raise own.refuse(f"{key} differs from layer to layer, which this architecture's do not.")
    return min(counts, default=None)


def _rope_scaling(own: Config) -> dict[str, Any]:
    scaling = own.within("rope.scaling.")
    factor = scaling.get("factor", _NUMBER, own.get("rope.scale_linear", _NUMBER))
    kind = scaling.get("type", str, "linear")
    entries = {"rope_type": "default" if kind == "none" else kind, "factor": factor or 1}
    scaling.allow("yarn_attn_factor")  # The converter writes it, and llama.cpp does not read it.
    entries["amplitude_factor"] = scaling.get("attn_factor", _NUMBER)
    yarn = {name: scaling.get(key, _NUMBER) or None for key, name in _YARN.items()}
    yarn |= {"mscale": 1, "truncate": scaling.get("yarn_truncate", bool)}
    return _stated(entries | (yarn if kind == "yarn" else {}))
