"""LoRA adapters, from PEFT or GGUF. Their factors become tensors of the model, beside the matrices that they change.

y = x @ W.T + x @ A.T @ (scale * B).T
"""

import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from bitmill.base.config import Config
from bitmill.base.errors import FormatError
from bitmill.base.model_files import ADAPTER_WEIGHTS, ModelFile
from bitmill.checkpoints.checkpoint import Checkpoint
from bitmill.checkpoints.gguf import reader as gguf
from bitmill.checkpoints.gguf.file import Gguf
from bitmill.checkpoints.gguf.header import is_gguf
from bitmill.checkpoints.safetensors import reader as safetensors
from bitmill.checkpoints.safetensors.file import Safetensors
from bitmill.checkpoints.safetensors.packed_checkpoint import PackedCheckpoint
from bitmill.graph.recording import LOW_RANK
from bitmill.graph.roles import Role
from bitmill.graph.tensors import LazyTensors
from bitmill.models import read_config
from bitmill.models.edits import Edits, floats_of
from bitmill.models.family import Family
from bitmill.quant.floats import Floats

# The tensors show these, or they are about training.
_HARMLESS = """
    base_model_name_or_path revision task_type inference_mode auto_mapping peft_version r rank_pattern target_modules
    exclude_modules layers_to_transform layers_pattern lora_dropout megatron_* loftq_config eva_config corda_config
    qalora_group_size runtime_config ensure_weight_tying modules_to_save unsloth_*
"""
_KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # Other ways to start an adapter change the base too.
_PEFT_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")


@dataclass(frozen=True)
class _Factors:
    a: Floats  # [rank][input]
    b: Floats  # [output][rank], with the scale in it.


def with_adapter(base: Checkpoint, path: Path) -> Checkpoint:
    if not isinstance(base.stored, Gguf | PackedCheckpoint):
        raise ValueError(
            f"{base.source} is no longer in the basis that adapters are trained on. Use the original model."
        )
    model = read_config(base.config)
    as_gguf = path.is_file() and is_gguf(path)
    files, by_module = _from_gguf(path, base, model) if as_gguf else _from_peft(path, model)
    if base.config.entries.get("tiled_value_heads", False) != (as_gguf and getattr(model, "gguf_tiles_heads", False)):
        raise FormatError(f"{path} and {base.source} order this family's heads differently. Give both in one format.")
    tensors: LazyTensors = {}
    for name, factors in _as_the_model_has_them(by_module, model, as_gguf, path).items():
        if name not in base.tensors or model.role_of(name) in (None, Role.EMBEDDING) or ".experts." in name:
            raise FormatError(f"{path} changes {name}, for which bitmill takes no adapter. Is it this model's?")
        down, up = (name + suffix for suffix in LOW_RANK)
        tensors |= {down: partial(np.asarray, factors.a), up: partial(np.asarray, factors.b)}
    return replace(base, tensors=base.tensors | tensors, adapter_files=[*base.adapter_files, *files])


def _as_the_model_has_them(
    by_module: dict[str, _Factors], model: Family, as_gguf: bool, path: Path
) -> dict[str, _Factors]:
    """A family cuts and reorders a matrix's rows, and so B's. A last column tells which A each part goes with."""
    listed = list(by_module.values())
    marked: LazyTensors = {
        name: partial(np.pad, each.b, [(0, 0), (0, 1)], constant_values=index)
        for index, (name, each) in enumerate(by_module.items())
    }
    edits = Edits(str(path), marked, is_gguf=as_gguf)
    model.edit(edits)
    parts = {name: floats_of(read()) for name, read in edits.tensors.items()}
    return {name: _Factors(listed[int(part[0, -1])].a, part[:, :-1].copy()) for name, part in parts.items()}


def _from_peft(path: Path, model: Family) -> tuple[list[Path], dict[str, _Factors]]:
    folder = path if path.is_dir() else path.parent
    found = [folder / name for name in ADAPTER_WEIGHTS if (folder / name).is_file()] if path.is_dir() else [path]
    if not found or not (folder / ModelFile.ADAPTER_CONFIG).is_file():
        raise FormatError(f"{path} is no adapter. Give a folder with {ModelFile.ADAPTER_CONFIG}, or a GGUF file.")
    config = Config.read(folder / ModelFile.ADAPTER_CONFIG)
    scale_of = read_peft_config(config)
    file = Safetensors(found[0])
    by_module = {}
    for name in file:
        if not (match := _PEFT_NAME.fullmatch(name)):
            raise FormatError(f"{found[0]} has {name:.100}, which is no factor of a plain LoRA. Merge it with PEFT.")
        pair = [file.get(name.replace(f".lora_{match[2]}.", f".lora_{factor}.")) for factor in "AB"]
        own = safetensors.own_name_of(f"{match[1]}.weight", type(model))
        by_module[own] = _factors(found[0], match[1], pair, partial(scale_of, match[1]))
    return [found[0], Path(config.source)], by_module


def read_peft_config(config: Config) -> Callable[[str, int], float]:
    """Returns the scale as a function of a module's name and its rank."""
    alpha = config.number("lora_alpha", 8)
    patterns = config.section("alpha_pattern")
    alphas = {pattern: patterns.number(pattern) for pattern in patterns.entries}
    is_stabilized = config.get("use_rslora", bool, False)
    config.allow(_HARMLESS)
    config.require("peft_type", "LORA")
    config.require("bias", "none")
    config.require("init_lora_weights", *_KEEPS_THE_BASE)
    for key in config.unaccounted:  # PEFT keeps gaining variants, each of which is off or empty unless it is used.
        config.require(key, False, [], {})
    config.finish()

    def scale(module: str, rank: int) -> float:
        own = next((value for pattern, value in alphas.items() if f".{module}".endswith(f".{pattern}")), alpha)
        return own / (math.sqrt(rank) if is_stabilized else rank)

    if odd := [pattern for pattern in alphas if not re.fullmatch(r"[\w.]+", pattern)]:
        raise config.refuse(f"alpha_pattern must have the ends of modules' names, not {odd[0]!r:.80}.")
    return scale


def _from_gguf(path: Path, base: Checkpoint, model: Family) -> tuple[list[Path], dict[str, _Factors]]:
    file = Gguf(path)
    keys = Config(str(path), file.metadata)
    if keys.get("general.type", str) != "adapter":
        raise FormatError(f"{path} is a model, and no adapter.")
    alpha = keys.number("adapter.lora.alpha", 0, minimum=0)
    keys.require("adapter.type", "lora")
    keys.accept(key for key in keys.unaccounted if not key.startswith("adapter."))  # They describe the base.
    keys.finish()
    by_module = {}
    for name in file:
        module = name.removesuffix(".lora_a").removesuffix(".lora_b")
        pair = [file.get(f"{module}.lora_{factor}") for factor in "ab"]
        own = gguf.own_name_of(module, type(model))
        by_module[own] = _factors(path, module, pair, lambda rank: alpha / rank if alpha else 1)
    return file.files, by_module


def _factors(path: os.PathLike[str], module: str, pair: Sequence[object], scale: Callable[[int], float]) -> _Factors:
    a, b = (np.empty(0, np.float32) if each is None else floats_of(each) for each in pair)
    if a.ndim != 2 or b.ndim != 2 or not a.size or not b.size or len(a) != b.shape[1]:
        raise FormatError(f"{path} does not have two matrices that fit each other for {module:.100}.")
    return _Factors(a, b * np.float32(scale(len(a))))
