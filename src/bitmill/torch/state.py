"""A packed matrix in a `state_dict`: plain codes, scales and zero points, which do not depend on the kernel."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bitmill.kernels.matmul.packed import Packed, pack
from bitmill.kernels.matmul.unpacking import unpack
from bitmill.quant.blockwise import Blockwise
from bitmill.quant.quantized import from_stream

_PARTS = ("codes", "scales", "zero_points", "row_scales", "bias")


class HoldsPacked(nn.Module):  # type: ignore[misc]
    def packed(self) -> dict[str, Packed]:
        raise NotImplementedError

    def take(self, packed: dict[str, Packed]) -> None:
        raise NotImplementedError

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, packed in self.packed().items():
            destination |= {f"{prefix}{name}_{part}": tensor for part, tensor in _tensors(packed).items()}

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        *_, missing, _, errors = rest
        loaded = self.packed()
        for name, packed in loaded.items():
            stem = f"{prefix}{name}_"
            given = {part: state.pop(stem + part) for part in _PARTS if stem + part in state}
            if lacking := [stem + part for part in _PARTS[:2] if part not in given]:
                missing += lacking
                continue
            try:
                loaded[name] = _packed(given, packed)
            except (ValueError, TypeError) as error:
                errors.append(f"{stem}codes do not fit: {error} Quantize with the same bits and block_size.")
        if any(loaded[name] is not packed for name, packed in self.packed().items()):
            self.take(loaded)
        super()._load_from_state_dict(state, prefix, *rest)


def _tensors(packed: Packed) -> dict[str, Tensor]:
    weights = unpack(packed)
    scales, *row_scales = weights.scales
    arrays = {"codes": weights.stream, "scales": _plain(scales)}
    if isinstance(weights.zero, Blockwise):
        arrays["zero_points"] = _plain(weights.zero)
    elif not weights.coding.levels:
        arrays["zero_points"] = np.full(scales.values.shape, weights.zero, np.float16)
    if row_scales:
        arrays["row_scales"] = row_scales[0].floats()[..., 0]
    if packed.bias is not None:
        arrays["bias"] = packed.bias[:, : packed.outputs]
    return {part: torch.from_numpy(np.array(array, order="C")) for part, array in arrays.items()}


def _plain(parameter: Blockwise) -> Any:
    return parameter.values if parameter.values.dtype in (np.uint8, np.float16) else parameter.floats()


def _packed(given: dict[str, Tensor], old: Packed) -> Packed:
    layout = old.layout
    shape = (len(old), old.outputs, old.inputs)
    codes = given.pop("codes")
    expected = (*shape[:2], -(-old.inputs * layout.coding.width // 8))
    if codes.dtype != torch.uint8 or codes.shape != expected:
        raise ValueError(f"they must be uint8 of shape {list(expected)}, not {codes.dtype} of {list(codes.shape)}.")
    floats = {part: tensor.float().numpy(force=True) for part, tensor in given.items()}
    block = layout.scales[0].block
    weights = from_stream(
        shape, layout.coding, codes.numpy(force=True), floats["scales"], floats.get("zero_points"), block
    )
    weights = weights.times(floats["row_scales"]) if "row_scales" in floats else weights
    return pack(weights, floats["bias"].reshape(shape[:2]) if "bias" in floats else None, layout.kernel)
