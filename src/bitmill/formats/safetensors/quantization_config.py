"""What a safetensors checkpoint says of its own quantization."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bitmill.formats.settings import Settings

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


def read_quantization(folder: Path) -> Mapping[str, Any]:
    """The entries, all of which `packed_layers` applies or need not apply."""
    config = Settings.read(folder / "config.json", optional=True)
    entries = config.get("quantization", dict) or config.get("quantization_config", dict, {})
    if (file := folder / "quantize_config.json").exists():  # It may say more than config.json does.
        entries = {"quant_method": "gptq", **Settings.read(file).entries, **entries}
    settings = Settings(f"{folder}, in its quantization config", entries)
    method = settings.get("quant_method", str)
    if method not in _READERS:
        raise config.refuse(
            f"it is quantized by {method!r}, which bitmill does not read. "
            "Use the float model, or a GGUF, GPTQ, AWQ or MLX one."
        )
    _READERS[method](settings)
    settings.finish()
    return settings.entries


def _gptq(settings: Settings) -> None:
    settings.allow(_HISTORY + _EVIDENT)
    settings.require("method", settings.get("quant_method", str))
    settings.require("pack_dtype", "int32")
    settings.require("is_marlin_format", False)
    settings.require("data_type", "int")
    settings.get("checkpoint_format", str)
    settings.get("format", str)


def _awq(settings: Settings) -> None:
    _gptq(settings)
    settings.get("version", str)


def _bitnet(settings: Settings) -> None:
    settings.require("linear_class", "bitlinear", "autobitlinear")
    settings.require("quantization_mode", "offline", "online")
    settings.require("use_rms_norm", False)
    settings.allow("modules_to_not_convert rms_norm_eps")


def _mxfp4(settings: Settings) -> None:
    settings.allow("modules_to_not_convert dequantize")


def _mlx(settings: Settings) -> None:
    settings.allow("bits group_size mode")
    for key, own in settings.entries.items():
        if isinstance(own, dict) and own.keys() & {"bits", "group_size"}:  # One layer's settings.
            _mlx(section := settings.section(key))
            section.finish()
        elif re.match(r"model\.|lm_head$", key):  # Whether a layer is quantized, which its tensors show.
            settings.require(key, True, False)


_READERS = {"gptq": _gptq, "awq": _awq, "bitnet": _bitnet, "mxfp4": _mxfp4, None: _mlx}
