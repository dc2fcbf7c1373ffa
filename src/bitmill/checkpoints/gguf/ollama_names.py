"""Ollama's own converter spells some keys and tensors otherwise than llama.cpp's, and leaves the towers in."""

import base64
import re
from collections.abc import Callable, Collection

import numpy as np

from bitmill.base.config import Config
from bitmill.checkpoints.gguf.header import Keys
from bitmill.text.templates.formats import built_in

_ARCHITECTURES = {"gptoss": "gpt-oss", "glm4moelite": "deepseek2", "olmo3": "olmo2", "qwen25vl": "qwen2vl"}
_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
    "rope.mrope_section": "rope.dimension_sections",
    "mrope_sections": "rope.dimension_sections",
    "norm_top_k_prob": "expert_weights_norm",
}
# About images and sound.
_UNUSED_KEYS = re.compile(
    r"(clip\.)?(vision|audio|mm)\..*|image_token_\w+|vision_\w+_token_id|spatial_merge_size|(rope\.)?mrope_interleaved"
)
_UNUSED_TENSORS = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")
_MODULES = {
    "attn_out": "attn_output",
    "ssm_dt": "ssm_dt.bias",
    "ffn_latent_in": "ffn_latent_down",
    "ffn_latent_out": "ffn_latent_up",
    "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale",
}
_PRE_TOKENIZERS = {"gptoss": "gpt-4o", "glm4moelite": "glm4", "mistral3": "tekken", "lfm2": "lfm2"}
_LONG_CONTEXT = 131072
_OUTSIDE = {"dense.0.weight": "dense_2.weight", "dense.1.weight": "dense_3.weight", "norm.weight": "output_norm.weight"}
_LLAMA3_END = 128009


def llama_cpp_tensor_name(name: str) -> str | None:
    """Returns llama.cpp's name for one of Ollama's tensors, or None if text does not need it."""
    if name.startswith(_UNUSED_TENSORS):
        return None
    match = re.fullmatch(r"(blk\.\d+\.)(.+?)(\.weight|\.bias|)", name)
    if not match or match[2] not in _MODULES or (match[2] == "ssm_dt" and match[3]):
        return _OUTSIDE.get(name, name)
    return match[1] + _MODULES[match[2]] + match[3]


def llama_cpp_keys(metadata: Config, tensors: Collection[str] = ()) -> Config:
    """llama.cpp's files come out as they went in."""
    given = metadata.get("general.architecture", str, "")
    embeds = given == "gemma3" and "dense.0.weight" in tensors
    architecture = "gemma-embedding" if embeds else _ARCHITECTURES.get(given, given)
    common = {key: value for key, value in metadata.entries.items() if not key.startswith(f"{given}.")}
    own = {key.removeprefix(f"{given}."): value for key, value in metadata.entries.items() if key not in common}
    common["general.architecture"] = architecture
    if given in _PRE_TOKENIZERS and metadata.get("tokenizer.ggml.pre", str, "default") == "default":
        common["tokenizer.ggml.pre"] = _PRE_TOKENIZERS[given]
    if embeds:
        own.pop("attention.causal", None)
    elif given in _REPAIRS:
        _REPAIRS[given](metadata.within(f"{given}."), own, common)
    if own.get("ssm.v_head_reordered") is True:  # As in llama.cpp. False is left to be refused.
        del own["ssm.v_head_reordered"]
    kept = {_KEYS.get(key, key): value for key, value in own.items() if not _UNUSED_KEYS.fullmatch(key)}
    return Config(metadata.source, common | {f"{architecture}.{key}": value for key, value in kept.items()})


def _gemma3(keys: Config, own: Keys, common: Keys) -> None:
    """Published files leave out what Ollama assumes."""
    marks = {"mm.tokens_per_image", "rope.global.freq_base", "rope.local.freq_base"}
    has_flags = common.keys() & {"tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token"}
    if marks & own.keys() or has_flags or "attention.layer_norm_rms_epsilon" not in own:
        common.setdefault("tokenizer.chat_template", built_in("gemma3"))
        if keys.count("context_length") >= _LONG_CONTEXT:
            own.setdefault("rope.scaling.factor", 8.0)


def _gemma4(keys: Config, own: Keys, common: Keys) -> None:
    if keys.whole().get("tokenizer.ggml.model", str) == "llama" and "tokenizer.ggml.merges" in common:
        common["tokenizer.ggml.model"] = "gemma4"


def _gpt_oss(keys: Config, own: Keys, common: Keys) -> None:
    own.setdefault("rope.scaling.type", "yarn")


def _glm_flash(keys: Config, own: Keys, common: Keys) -> None:
    """Ollama states GLM Flash's sizes for a head, and llama.cpp for the latent vector."""
    latent = keys.count("attention.kv_lora_rank")
    own["attention.key_length_mla"] = keys.count("attention.key_length")
    own["attention.value_length_mla"] = keys.count("attention.value_length", own["attention.key_length_mla"])
    own["attention.key_length"] = latent + keys.count("rope.dimension_count")
    own["attention.value_length"] = latent
    own["attention.head_count_kv"] = 1


def _llama3(keys: Config, own: Keys, common: Keys) -> None:
    """Early files name no pre-tokenizer."""
    is_llama3 = keys.whole().get("tokenizer.ggml.tokens", list, [])[_LLAMA3_END:][:1] == ["<|eot_id|>"]
    if is_llama3 and keys.whole().get("tokenizer.ggml.pre", str, "default") == "default":
        common["tokenizer.ggml.pre"] = "llama-bpe"


def _ministral(keys: Config, own: Keys, common: Keys) -> None:
    if keys.get("rope.scaling.mscale", (int, float)) == 1:  # Any other is left to be refused.
        del own["rope.scaling.mscale"]


def _arctic_embed(keys: Config, own: Keys, common: Keys) -> None:
    """Some files spell SentencePiece's table in base 64, a letter at a time."""
    if isinstance(letters := common.get(key := "tokenizer.ggml.precompiled_charsmap"), list):
        common[key] = np.frombuffer(base64.b64decode("".join(letters)), np.uint8)


_REPAIRS: dict[str, Callable[[Config, Keys, Keys], None]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "llama": _llama3,
    "mistral3": _ministral,
    "bert": _arctic_embed,
    "gptoss": _gpt_oss,
    "glm4moelite": _glm_flash,
}
