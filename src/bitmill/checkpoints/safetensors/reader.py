"""Checkpoints in transformers' layout."""

import re
from collections.abc import Collection
from functools import partial
from pathlib import Path

import numpy as np

from bitmill.base.config import Config
from bitmill.base.errors import FormatError
from bitmill.base.files import file_beside
from bitmill.base.model_files import ModelFile
from bitmill.checkpoints.checkpoint import Checkpoint, loaded_entries, own_name, renamed
from bitmill.checkpoints.safetensors.file import Safetensors
from bitmill.checkpoints.safetensors.packed_checkpoint import PackedCheckpoint
from bitmill.checkpoints.tensor_file import TensorFile
from bitmill.graph.tensors import LazyTensors, Tensor
from bitmill.models import read_config, text_config
from bitmill.models.edits import Edits
from bitmill.models.family import Family
from bitmill.text.files import CHANGE_TOKENS, read_text_files
from bitmill.text.sentences import dense_folders, with_sentence_files

_WRAPPERS = r"(?:(?:model|language_model|text_model|backbone|bert|roberta|mpnet|distilbert)\.)*"
_LAYER = r"(?:layers|encoder\.layers?|transformer\.layer)\.(\d+)\."
_NAME = re.compile(rf"{_WRAPPERS}(?:{_LAYER})?(.+?)(?:\.weight|\.gamma|([._]bias|\.beta))?")
# Towers for images and sound, multi-token prediction heads, and RoPE's frequencies, which the config gives.
_UNUSED = re.compile(
    rf"{_WRAPPERS}(vision_tower|vision_model|vision_embedder|visual|embed_vision|connector|multi_modal_projector)\..*"
    rf"|{_WRAPPERS}(audio_tower|embed_audio|mtp)\..*"
    r"|mm_projector\..*"
    r"|.*rotary_emb\.inv_freq"
)


def from_hugging_face(weights: PackedCheckpoint) -> Checkpoint:
    folder = weights.path if weights.path.is_dir() else weights.path.parent
    if (adapter := folder / ModelFile.ADAPTER_CONFIG).exists():
        raise FormatError(
            f"{adapter} describes an adapter. Give its folder as adapter= or --adapter, beside the base model."
        )
    config = with_sentence_files(text_config(Config.read(folder / ModelFile.CONFIG)), folder)
    model = read_config(config)
    own_names = own_names_of(weights, type(model), skipped=range(model.layers, model.layers + model.mtp_layers))
    # MLX's converter turns convolutions around when it adds one to the norms beside them.
    shapes = (entry.shape or () for entry in weights.entries.values())
    is_from_mlx = any(len(shape) == 3 and shape[1] > shape[2] == 1 for shape in shapes)
    edits = Edits(str(folder), rename(weights, type(model), own_names), is_gguf=False, has_added_one=is_from_mlx)
    model.edit(edits)
    text = read_text_files(folder, config)
    stated = {key: value for key in CHANGE_TOKENS if (value := text.tokenizer_config.entries.get(key))}
    Config(text.tokenizer_config.source, stated).finish()
    loaded = loaded_entries(weights, own_names)
    return Checkpoint(
        str(folder),
        config,
        text,
        edits.tensors | _dense_tensors(weights, folder, config),
        weights,
        loaded,
        weights.is_quantized,
    )


def _dense_tensors(weights: TensorFile, folder: Path, config: Config) -> LazyTensors:
    """Each Dense module has a folder of its own. Their files are added to the model's."""
    tensors: LazyTensors = {}
    for index, name in enumerate(dense_folders(config)):
        module = Safetensors(file_beside(folder / ModelFile.MODULES, f"{name}/config.json").parent)
        weights.files += module.files
        own = {"linear.weight": f"dense.{index}", "linear.bias": f"dense.{index}_bias"}
        tensors |= {own.get(each, f"{name}/{each}"): partial(module.__getitem__, each) for each in module}
    return tensors


def own_names_of(weights: TensorFile, family: type[Family], skipped: Collection[int] = ()) -> dict[str, str]:
    """Returns bitmill's names of the tensors that text needs, outside the `skipped` layers.

    A name that is unknown stays as it is.
    """
    own_names = {name: own_name_of(name, family) for name in weights if not _UNUSED.fullmatch(name)}
    return {name: own for name, own in own_names.items() if _layer_of(name) not in skipped}


def own_name_of(name: str, family: type[Family]) -> str:
    layer, module, bias = match.groups() if (match := _NAME.fullmatch(name)) else (None, name, None)
    names = family.safetensors_names if layer else family.safetensors_outside
    return own_name(names, layer, module, is_bias=bool(bias)) or name


def _layer_of(name: str) -> int | None:
    return int(match[1]) if (match := _NAME.fullmatch(name)) and match[1] else None


def rename(weights: TensorFile, family: type[Family], own_names: dict[str, str]) -> LazyTensors:
    def is_transposed(experts: str) -> bool:
        """Fused float experts are [E, N, K] in some files and [E, K, N] in others, even of one family."""
        gate_up, down = (weights.entries.get(f"{experts}.{each}_proj") for each in ("gate_up", "down"))
        shapes = [(each and each.shape) or () for each in (gate_up, down)]
        return [len(shape) for shape in shapes] == [3, 3] and shapes[0][2] == 2 * shapes[1][1]

    def read(name: str) -> Tensor:
        tensor = weights[name]
        if isinstance(tensor, np.ndarray) and name.endswith("_proj") and is_transposed(name.rpartition(".")[0]):
            return tensor.swapaxes(1, 2)
        return tensor

    return renamed(weights, own_names, read, interleaved=family.interleaves_experts)
