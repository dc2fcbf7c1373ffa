"""A safetensors checkpoint, with the parts of each quantized layer joined as `<layer>.weight`."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bitmill.base.errors import FormatError
from bitmill.checkpoints.safetensors import bitsandbytes, packed_layers, scaled_layers
from bitmill.checkpoints.safetensors.file import Safetensors
from bitmill.checkpoints.safetensors.packed_layers import Config, LayerTensors
from bitmill.checkpoints.safetensors.quantization_config import SCALED_METHODS, read_quantization
from bitmill.checkpoints.tensor_file import TensorEntry, TensorFile
from bitmill.graph.tables import Bytes, Table, viewed_as
from bitmill.quant.quantized import Quantized

_Layout = Callable[[LayerTensors, Config], Quantized]
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "U32": "uint32"}
# How a GPU should round activations, keys and values. bitmill finds its own scales for those.
_OF_ACTIVATIONS = re.compile(
    r".*(\.(input|output|input_global|[qkv])_(scale|zero_point)|[._]activation_scale|\.input_scale_ub)"
)
_SCALED = {
    "F8_E4M3": ("FP8", scaled_layers.fp8),
    "I8": ("INT8", scaled_layers.int8),
    "I32": ("packed INT", scaled_layers.packed_integers),
    "U8": ("FP4", scaled_layers.fp4),
}
_BESIDE_SCALED = ("scale", "scale_2", "global_scale", "zero_point", "g_idx", "shape")


class PackedCheckpoint(TensorFile):
    def __init__(self, path: Path) -> None:
        self._raw = raw = Safetensors(path)
        entries = {
            name: TensorEntry(partial(raw.__getitem__, name), raw.types[name], raw.nbytes(name), raw.shapes[name])
            for name in raw
        }
        super().__init__(path, raw.files, entries)
        self._config = read_quantization(path if path.is_dir() else path.parent)
        self._joined: dict[str, tuple[dict[str, str], Config]] = {}
        self.is_quantized = False
        method = self._config.get("quant_method")
        for name in raw:
            if method in SCALED_METHODS:
                self._recognize_scaled(name)
            elif method == "bitsandbytes":
                self._recognize_bitsandbytes(name)
            else:
                self._recognize(name, method)

    def _table(self, names: list[str]) -> Table:
        raw = self._raw
        if (type := self.entries[names[0]].type) in ("F32", "F16", "BF16"):
            return Table([list(map(raw.span, names))], partial(viewed_as, _DTYPES[type]))
        if type != "MLX":
            raise ValueError(f"bitmill does not look rows up in {type}.")
        parts, config = self._joined[names[0]]
        arrays = [[raw.span(self._joined[name][0][part]) for name in names] for part in parts]
        return Table(arrays, partial(_mlx_rows, {part: _DTYPES[raw.types[parts[part]]] for part in parts}, config))

    def _recognize(self, name: str, method: str | None) -> None:
        layer, _, part = name.rpartition(".")

        def beside(*parts: str) -> dict[str, str]:
            return self._present({part: f"{layer}.{part}" for part in parts})

        if part == "qweight":
            if method not in ("gptq", "awq"):
                raise FormatError(f"{self.path}: {name} is GPTQ or AWQ, and only config.json can say which. Add it.")
            layout = packed_layers.gptq if method == "gptq" else packed_layers.awq
            self._join(layer, method.upper(), layout, beside("qweight", "qzeros", "scales", "g_idx"))
        elif part == "weight" and self._raw.types[name] == "U32" and beside("scales"):
            self._join(layer, "MLX", packed_layers.mlx, beside("weight", "scales", "biases"))
        elif part == "weight" and self._raw.types[name] == "U8" and beside("weight_scale"):
            if method != "bitnet":
                raise FormatError(f"{self.path}: only config.json can say how to apply the scale of {name}. Add it.")
            self._join(layer, "BitNet", packed_layers.bitnet, beside("weight", "weight_scale"))
        elif method == "bitnet" and name.endswith("_proj.weight") and not self._is_exempt(layer):
            if self._config.get("quantization_mode") == "online":
                self._join(layer, "BitNet", packed_layers.bitnet_in_training, beside("weight"))
        elif name.endswith((".blocks", "_blocks")) and (scales := f"{name.removesuffix('blocks')}scales") in self._raw:
            experts = name[: -len(".blocks")].removesuffix("_weight")
            self._join(experts, "MXFP4", packed_layers.mxfp4_experts, {"blocks": name, "scales": scales})

    def _recognize_scaled(self, name: str) -> None:
        """Fused experts have no `.weight` in their names."""
        stem = name.removesuffix("_packed")
        parts = self._present({part: f"{stem}_{part}" for part in _BESIDE_SCALED})
        parts |= self._present({"scale": f"{stem}_scale_inv"})  # It multiplies all the same.
        if _OF_ACTIVATIONS.fullmatch(name):
            del self.entries[name]
        elif "scale" in parts and self._raw.types[name] in _SCALED:
            self._join(stem.removesuffix(".weight"), *_SCALED[self._raw.types[name]], parts | {"weight": name})

    def _recognize_bitsandbytes(self, name: str) -> None:
        if match := re.fullmatch(r"(.+)\.weight\.quant_state\.bitsandbytes__(nf4|fp4)", name):
            weight = f"{match[1]}.weight"
            others = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
            parts = {"weight": weight, "state": name} | {part: f"{weight}.{part}" for part in others}
            self._join(match[1], match[2].upper(), bitsandbytes.four_bits, self._present(parts))
        elif (layer := name.removesuffix(".SCB")) != name and self._raw.types.get(f"{layer}.weight") == "I8":
            parts = {part: f"{layer}.{part}" for part in ("weight", "SCB", "weight_format")}
            self._join(layer, "INT8", bitsandbytes.eight_bits, self._present(parts))

    def _present(self, parts: dict[str, str]) -> dict[str, str]:
        return {part: name for part, name in parts.items() if name in self._raw}

    def _is_exempt(self, layer: str) -> bool:
        exempt = self._config.get("modules_to_not_convert")
        return isinstance(exempt, list) and any(str(module) in layer for module in exempt)

    def _join(self, layer: str, type: str, layout: _Layout, parts: dict[str, str]) -> None:
        own = self._config.get(layer)  # MLX may give a layer its own settings.
        config = {**self._config, "mode": "affine", **own} if isinstance(own, dict) else self._config
        for name in parts.values():
            self.entries.pop(name, None)
        if f"{layer}.weight" in self.entries:
            raise FormatError(f"{self.path} holds {layer} both as floats and as {type}. Keep one of the two.")
        self.entries[f"{layer}.weight"] = TensorEntry(
            lambda: layout({part: self._raw[name] for part, name in parts.items()}, config),
            type,
            sum(map(self._raw.nbytes, parts.values())),
        )
        self._joined[f"{layer}.weight"] = (parts, config)
        self.is_quantized = True


def _mlx_rows(dtypes: dict[str, str], config: Config, *arrays: Bytes) -> Quantized:
    parts = {part: viewed_as(dtype, rows) for (part, dtype), rows in zip(dtypes.items(), arrays, strict=True)}
    return packed_layers.mlx(parts, config)
