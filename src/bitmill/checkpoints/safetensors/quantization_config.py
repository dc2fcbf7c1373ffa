"""What a safetensors checkpoint says of its own quantization."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from bitmill.base.config import Config
from bitmill.base.model_files import ModelFile

Derived = Mapping[str, Any]

# How the weights were found, which layers were left as floats, and which GPU kernel should run them.
_HISTORY = """
    meta dataset tokenizer damp_* true_sequential static_groups act_group_aware mse batch_size model_seqlen
    pad_token_id cache_block_outputs block_name_to_quantize module_name_preceding_first_block model_name_or_path
    model_file_base_name modules_in_block_to_quantize modules_to_not_convert lm_head
    backend use_exllama disable_exllama exllama_config use_cuda_fp16 max_input_length do_fuse fuse_max_seq_len
    modules_to_fuse
    autoround_version provider iters lr minmax_lr nsamples seqlen amp enable_* gradient_accumulate_steps
    low_gpu_mem_usage scale_dtype train_bs to_quant_block_names quant_block_list
"""
# What each layer's own tensors show.
_EVIDENT = "bits group_size desc_act sym zero_point dynamic"
SCALED_METHODS = ("compressed-tensors", "modelopt", "fp8", "fbgemm_fp8")
_COMPRESSED_FORMATS = [
    *(f"{kind}-quantized" for kind in ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack", "mxfp8")),
    *("mixed-precision", "dense"),
]
_MODELOPT_ALGORITHMS = """
    FP8 FP8_PER_CHANNEL_PER_TOKEN FP8_PB_WO NVFP4 W4A16_NVFP4 W4A8_NVFP4_FP8 MXFP8 MIXED_PRECISION
"""
# The layout that each of AutoRound's packing formats has.
_AUTO_ROUND = {
    "auto_round:auto_gptq": {"quant_method": "gptq"},
    "auto_round:auto_awq": {"quant_method": "awq"},
    **{name: {"quant_method": "gptq", "format": "gptq_v2"} for name in ("auto_round", "auto_round:gptqmodel")},
}


def read_quantization(folder: Path) -> Mapping[str, Any]:
    """The entries, all of which the layers' readers apply or need not apply, and what follows from them."""
    config = Config.read(folder / ModelFile.CONFIG, optional=True)
    entries = config.get("quantization", dict) or config.get("quantization_config", dict, {})
    entries = entries or config.section("text_config").get("quantization_config", dict, {})
    if "quant_algo" in entries:  # ModelOpt does not always name itself.
        entries = {"quant_method": "modelopt", **entries}
    if (file := folder / ModelFile.GPTQ_CONFIG).exists():  # It may say more than config.json does.
        entries = {"quant_method": "gptq", **Config.read(file).entries, **entries}
    if not entries and (file := folder / ModelFile.MODELOPT_CONFIG).exists():  # Older ModelOpt writes only this.
        entries = {"quant_method": "modelopt", **Config.read(file).get("quantization", dict, {})}
    settings = Config(f"{folder}, in its quantization config", entries)
    method = settings.get("quant_method", str)
    if method not in _READERS:
        raise config.refuse(
            f"it is quantized by {method!r}, which bitmill does not read. "
            f"Use the float model, or one in GGUF, MLX, {', '.join(filter(None, _READERS))}."
        )
    derived = _READERS[method](settings)
    settings.finish()
    return {**settings.entries, **(derived or {})}


def _gptq(settings: Config) -> None:
    settings.allow(_HISTORY + _EVIDENT)
    settings.require("method", settings.get("quant_method", str))
    settings.require("pack_dtype", "int32")
    settings.require("is_marlin_format", False)
    settings.require("data_type", "int")
    settings.get("checkpoint_format", str)
    settings.get("format", str)


def _awq(settings: Config) -> None:
    _gptq(settings)
    settings.get("version", str)


def _bitnet(settings: Config) -> None:
    settings.require("linear_class", "bitlinear", "autobitlinear")
    settings.require("quantization_mode", "offline", "online")
    settings.require("use_rms_norm", False)
    settings.allow("modules_to_not_convert rms_norm_eps")


def _mxfp4(settings: Config) -> None:
    settings.allow("modules_to_not_convert dequantize")


def _mlx(settings: Config) -> None:
    settings.allow("bits group_size mode")
    for key, own in settings.entries.items():
        if isinstance(own, dict) and own.keys() & {"bits", "group_size"}:  # One layer's settings.
            _mlx(section := settings.section(key))
            section.finish()
        elif re.match(
            r"(language_)?model\.|backbone\.|lm_head$", key
        ):  # Whether a layer is quantized, which its tensors show.
            settings.require(key, True, False)


def _auto_round(settings: Config) -> Derived:
    settings.allow(f"{_HISTORY} {_EVIDENT} extra_config regex_config supported_types block_name_to_quantize")
    settings.require("data_type", "int")
    settings.require("act_bits", 16)
    settings.require("rotation_configs", [])
    packing = settings.get("packing_format", str, settings.get("backend", str))
    if packing not in _AUTO_ROUND:
        raise settings.refuse(f"packing_format must be one of {', '.join(_AUTO_ROUND)}, not {packing!r:.80}.")
    return _AUTO_ROUND[packing]


def _bitsandbytes(settings: Config) -> None:
    settings.allow("*load_in_4bit *load_in_8bit bnb_4bit_* llm_int8_*")


def _fp8(settings: Config) -> Derived:
    settings.allow("activation_scheme ignored_layers modules_to_*convert dequantize scale_fmt kv_cache_scheme")
    settings.allow("weight_per_tensor act_per_tensor")
    settings.require("fmt", "e4m3")
    settings.require("expert_dtype", "fp8")
    return _block_sizes(settings, [_block(settings, "weight_block_size")])


def _fbgemm(settings: Config) -> Derived:
    settings.allow("activation_scale_ub modules_to_not_convert")
    return _block_sizes(settings, [])


def _compressed_tensors(settings: Config) -> Derived:
    """Each layer's tensors show its scheme, but for the size of a block that does not divide it."""
    settings.allow("ignore kv_cache_scheme global_compression_ratio version")
    settings.require("format", *_COMPRESSED_FORMATS)
    settings.require("quantization_status", "compressed", "frozen")
    settings.require("transform_config", {})
    if settings.section("sparsity_config").get("format", str, "dense") != "dense":
        raise settings.refuse("its sparsity_config has a format of its own, which bitmill does not read.")
    blocks = []
    groups = settings.section("config_groups")
    for group in map(groups.section, groups.entries):
        weights = group.section("weights")
        blocks += [_block(weights, "block_structure"), [1, weights.count("group_size", 0, minimum=-1)]]
        weights.allow("num_bits type symmetric strategy dynamic actorder observer* scale_dtype zp_dtype")
        weights.finish()
        group.allow("targets input_activations output_activations")
        group.require("format", *_COMPRESSED_FORMATS)
        group.finish()
    return _block_sizes(settings, blocks)


def _modelopt(settings: Config) -> Derived:
    settings.allow("producer exclude_modules kv_cache_quant_algo group_size quantized_layers")
    settings.require("quant_algo", *_MODELOPT_ALGORITHMS.split())
    return _compressed_tensors(settings)


def _block(settings: Config, key: str) -> list[int]:
    return settings.several(key, int) or [0, 0]


def _block_sizes(settings: Config, blocks: list[list[int]]) -> Derived:
    if any(len(block) != 2 for block in blocks):
        raise settings.refuse("a block's size must be its rows and its columns.")
    return {
        "block_rows": {rows for rows, _ in blocks if rows > 0},
        "block_columns": {columns for _, columns in blocks if columns > 0},
    }


_READERS: dict[str | None, Callable[[Config], Derived | None]] = {
    "gptq": _gptq,
    "awq": _awq,
    "auto-round": _auto_round,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "fp8": _fp8,
    "fbgemm_fp8": _fbgemm,
    "bitsandbytes": _bitsandbytes,
    "bitnet": _bitnet,
    "mxfp4": _mxfp4,
    None: _mlx,
}
