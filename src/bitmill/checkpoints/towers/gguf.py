"""A tower in GGUF: llama.cpp's `mmproj` file, or the part of one of Ollama's files. Its keys become a config.json."""

from typing import Any

from bitmill.base.config import Config
from bitmill.checkpoints.gguf.file import Gguf
from bitmill.checkpoints.towers.checkpoint import TowerCheckpoint, with_own_names
from bitmill.models.towers import names, read_tower

_BY_PROJECTOR_TYPE = {
    "idefics3": "idefics3",
    "gemma3": "gemma3",
    "gemma4v": "gemma4",
    "gemma4uv": "gemma4_unified",
    "pixtral": "mistral3",
    "qwen2.5vl_merger": "qwen2_5_vl",
    "qwen3vl_merger": "qwen3_vl",
}
_BY_OLLAMA_ARCHITECTURE = {
    "gemma3": "gemma3",
    "gemma4": "gemma4",
    "mistral3": "mistral3",
    "qwen25vl": "qwen2_5_vl",
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"), "qwen3_vl"),
}
# The language models that each tower is made for.
_TEXT_TYPES = {
    "idefics3": ("llama",),
    "gemma3": ("gemma3",),
    "gemma4": ("gemma4",),
    "gemma4_unified": ("gemma4",),
    "mistral3": ("llama", "mistral", "ministral3"),
    "qwen2_5_vl": ("qwen2_vl", "qwen2_5_vl"),
    "qwen3_vl": ("qwen3_vl", "qwen3_5", "qwen4"),
}
_QWEN_TOKENS = 4096  # For one image, where the file does not say. It is llama.cpp's limit too.
_HARMLESS = "feed_forward_length spatial_patch_size temporal_patch_size image_size num_channels projector_type"


def has_own_tower(file: Gguf) -> bool:
    """Whether it is one of Ollama's files, with a tower that bitmill runs beside the language model."""
    is_known = str(file.metadata.get("general.architecture")) in _BY_OLLAMA_ARCHITECTURE
    return is_known and any(map(names.IN_GGUF.fullmatch, file))


def may_have_tower(file: Gguf) -> bool:
    """Whether a language model is of an architecture for which towers are published."""
    return str(file.metadata.get("general.architecture")) in (*_BY_OLLAMA_ARCHITECTURE, "llama", "qwen2vl")


def from_gguf(file: Gguf, text: Config, max_tokens: int | None) -> TowerCheckpoint:
    metadata = Config(str(file.path), file.metadata)
    architecture = metadata.get("general.architecture", str, "")
    around = metadata.within(f"{architecture}.")
    if architecture == "clip":
        stated = around.get("vision.projector_type", str, around.get("projector_type", str))
        model_type = _BY_PROJECTOR_TYPE.get(stated)
    else:
        stated = architecture
        model_type = _BY_OLLAMA_ARCHITECTURE.get(architecture)
    if not model_type:
        raise metadata.refuse(f"bitmill does not run a vision tower of type {stated!r:.60}. See docs/images.md.")
    prefix = f"{architecture}.vision."
    own = {key: each for key, each in metadata.entries.items() if key.startswith(prefix)}
    # Ollama writes a 0 for a size that the model does not state.
    keys = Config(metadata.source, {key: each for key, each in own.items() if type(each) is not int or each}).within(
        prefix
    )
    width = text.count("hidden_size")
    if keys.count("projection_dim", width) != width or not text.get("model_type", str).startswith(
        _TEXT_TYPES[model_type]
    ):
        raise metadata.refuse(f"this vision tower was made for another model than {text.source}.")
    settings = Config(metadata.source, {"model_type": model_type} | _settings(model_type, keys, around, file))
    keys.allow(_HARMLESS)
    keys.finish()
    tower = read_tower(settings, text, max_tokens)
    tensors = filter(names.IN_GGUF.fullmatch, file)
    return with_own_names(settings, tower, file, tensors, "llama.cpp" if architecture == "clip" else "ollama")


def _settings(model_type: str, keys: Config, around: Config, file: Gguf) -> dict[str, Any]:
    layers, heads = (keys.get(key, int) for key in ("block_count", "attention.head_count"))
    width = keys.count("embedding_length")
    patch_size = keys.count("patch_size")
    epsilon = keys.get("attention.layer_norm_epsilon", (int, float))
    theta = keys.get("rope.freq_base", (int, float))
    vision = {"hidden_size": width, "patch_size": patch_size, "rope_theta": theta}
    named_so = {"num_hidden_layers": layers, "num_attention_heads": heads}
    merge_size = keys.get("spatial_merge_size", int, around.get("spatial_merge_size", int))
    scale_factor = keys.get("projector.scale_factor", int)
    if heads:
        keys.require("attention.key_length", width // heads)
        keys.require("attention.head_count_kv", heads)
    processor = {key: keys.several(key, float) or None for key in ("image_mean", "image_std")}
    positions = next(
        (entry.shape for name, entry in file.entries.items() if name.startswith(("v.position", "v.pos_"))), None
    ) or (0, 0)
    model: dict[str, Any] = {}
    match model_type:
        case "idefics3" | "gemma3":
            vision |= named_so | {"image_size": keys.count("image_size"), "layer_norm_eps": epsilon}
            tokens = (keys.count("image_size") // patch_size // max(scale_factor or 4, 1)) ** 2
            model = {
                "scale_factor": scale_factor,
                "mm_tokens_per_image": around.get("mm.tokens_per_image", int, tokens),
            }
            if model_type == "idefics3":
                processor["size"] = {"longest_edge": keys.get("preproc_image_size", int)}  # type: ignore[assignment]
        case "gemma4":
            vision |= named_so | {"head_dim": width // (heads or 1), "rms_norm_eps": epsilon}
            vision |= {"pooling_kernel_size": scale_factor, "position_embedding_size": positions[-2]}
        case "gemma4_unified":
            vision = {"mm_embed_dim": width, "patch_size": patch_size, "rms_norm_eps": epsilon}
            vision |= {"pooling_kernel_size": scale_factor, "mm_posemb_size": positions[-2]}
        case "mistral3":
            vision |= named_so | {"image_size": keys.count("image_size")}
            vision["hidden_act"] = "gelu" if around.get("use_gelu", bool) else "silu"
            model = {"spatial_merge_size": merge_size or 1}
        case _:
            vision |= {"depth": layers, "num_heads": heads, "spatial_merge_size": merge_size}
            vision |= _qwen25(keys, layers or 0) if model_type == "qwen2_5_vl" else _qwen3(keys, positions[-2])
            most = keys.get("max_pixels", int, _QWEN_TOKENS * (patch_size * (merge_size or 2)) ** 2)
            processor["max_pixels"] = keys.get("image_max_pixels", int, keys.get("longest_edge", int, most))
            processor["min_pixels"] = keys.get("image_min_pixels", int, keys.get("shortest_edge", int))
    return model | {"vision_config": _stated(vision), "image_processor": _stated(processor)}


def _qwen25(keys: Config, layers: int) -> dict[str, Any]:
    period = keys.count("n_wa_pattern", 8)
    full_layers = keys.several("fullatt_block_indexes", int) or list(range(period - 1, min(layers, 1 << 16), period))
    return {"window_size": keys.get("window_size", int), "fullatt_block_indexes": full_layers}


def _qwen3(keys: Config, positions: int) -> dict[str, Any]:
    marked = [layer for layer, is_marked in enumerate(keys.several("is_deepstack_layers", int)) if is_marked]
    keys.allow("num_positional_embeddings")
    deepstack = keys.several("deepstack_visual_indexes", int) or marked
    return {"num_position_embeddings": positions, "deepstack_visual_indexes": deepstack}


def _stated(entries: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if value is not None}
