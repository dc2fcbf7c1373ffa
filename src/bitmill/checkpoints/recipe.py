"""Which tensors of a float checkpoint get how many bits."""

import shlex
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitmill.base.errors import FormatError
from bitmill.checkpoints.checkpoint import Checkpoint, is_table
from bitmill.graph.roles import Role
from bitmill.graph.tensors import LazyTensors, Loaded
from bitmill.models import read_config
from bitmill.ops.quantize import quantize
from bitmill.quant.coding import coding_for
from bitmill.quant.quantized import Quantized

DEFAULT_BITS = 4
ENCODER_BITS = 8
UNQUANTIZED = 16
RUINOUS_BELOW = 4
_BUDGETS = (4, 3.5, 3, 2.5)  # In bits per weight, for calibration. Below those, a smaller model is better.


class Rule(NamedTuple):
    min_bits: int
    is_symmetric: bool  # Whether it goes without zero points.


# Keys, values and bottlenecks are small and sensitive. Experts are most of a model's bytes, and forgiving.
_RULES: dict[Role, Rule | None] = {
    Role.EMBEDDING: Rule(6, True),
    Role.KEY_VALUE: Rule(6, True),
    Role.BOTTLENECK: Rule(6, True),
    Role.ATTENTION: Rule(4, False),
    Role.MLP: Rule(0, False),
    Role.EXPERT_INPUT: Rule(0, True),
    # These stay in floats.
    Role.ROUTER: None,
    Role.CLASSIFIER: None,
    Role.ADAPTER: None,
    Role.ROTATION: None,
}
_WIDE_BLOCK = 64  # At its usual width, an encoder needs no zero points and fewer scales, which is faster.


def check_bits(bits: int | str | None) -> None:
    if bits is not None and bits != UNQUANTIZED:
        try:
            coding_for(bits)
        except ValueError as error:
            raise ValueError(f"{error} For a model, 16 leaves it unquantized.") from None


def ruins_models(bits: int | str) -> bool:
    """Whether round-to-nearest is known to leave an ordinary model talking nonsense, or far worse."""
    return bits != UNQUANTIZED and coding_for(bits).width < RUINOUS_BELOW


def rule_of(role: Role) -> Rule | None:
    return _RULES[role]


def min_bits(role: Role | None) -> int | None:
    """Returns the narrowest width of a matrix in this role, or None for a tensor that stays in floats."""
    rule = role and _RULES[role]
    return rule.min_bits if rule else None


def check_width(checkpoint: Checkpoint, bits: int | str | None) -> None:
    if checkpoint.is_quantized and bits is not None:
        raise ValueError(f"{checkpoint.source} is quantized already, and runs as it is stored. Leave bits out.")
    if not checkpoint.is_quantized:
        warn_if_ruinous(bits or DEFAULT_BITS)


def warn_if_ruinous(bits: int | str) -> None:
    if ruins_models(bits):
        advice = "Use 4 or more, or `bitmill quantize --calibrate`."
        warnings.warn(f"Round-to-nearest at bits={bits} ruins an ordinary model's answers. {advice}", stacklevel=6)


def table_bits(bits: int | str | None, budget: float | None) -> int:
    """Returns the width for the tables that a stored folder keeps."""
    return 32 if bits == UNQUANTIZED else 8 if bits in (7, 8) or (budget or 0) >= 7 else 6


def quantized(checkpoint: Checkpoint, bits: int | str) -> Checkpoint:
    """Each tensor is quantized when it is read. Tables stay as they are in their files."""
    is_wide = bits == ENCODER_BITS and not checkpoint.is_causal

    def read(name: str, minimum: int, symmetric: bool) -> Loaded:
        floats = checkpoint.tensors[name]()
        if not isinstance(floats, np.ndarray):  # A drafter may be quantized in part.
            return floats
        if is_wide:
            return wide(checkpoint.source, name, floats)
        own_bits = bits if coding_for(bits).width >= minimum else minimum
        return _rounded(checkpoint.source, name, floats, bits=own_bits, symmetric=symmetric)

    def read_small(name: str) -> Loaded:
        """Norms, biases and routers. As float32, they spare later starts the import of ml_dtypes."""
        array = checkpoint.tensors[name]()
        is_float = isinstance(array, np.ndarray) and array.dtype.kind != "i"
        return np.asarray(array, np.float32) if is_float else array

    tensors: LazyTensors = {
        name: given if is_table(name) else partial(read_small, name) for name, given in checkpoint.tensors.items()
    }
    family = read_config(checkpoint.config)
    for name in tensors:
        if (role := family.role_of(name)) and (rule := _RULES[role]):
            tensors[name] = partial(read, name, *rule)
    return replace(checkpoint, tensors=tensors, is_quantized=True)


def wide(source: str, name: str, floats: NDArray[Any]) -> Quantized:
    """Rounds a matrix of an encoder, or of a vision tower."""
    return _rounded(source, name, floats, bits=ENCODER_BITS, block_size=_WIDE_BLOCK, symmetric=True)


def _rounded(source: str, name: str, floats: NDArray[Any], **options: Any) -> Quantized:
    with blaming(source, name):
        return quantize(floats, **options)


@contextmanager
def blaming(source: str, name: str) -> Iterator[None]:
    try:
        yield
    except FormatError:
        raise
    except (ValueError, TypeError) as error:
        raise FormatError(f"{source}: the tensor {name} cannot be quantized: {error}") from None


def estimated_bytes(checkpoint: Checkpoint, bits: int | str | None) -> int:
    if checkpoint.is_quantized or bits == UNQUANTIZED:
        return sum(entry.nbytes for entry in checkpoint.loaded.values())
    return rounded_bytes(checkpoint.float_weights, bits)


def rounded_bytes(weights: int, bits: int | str | None) -> int:
    width = UNQUANTIZED if bits == UNQUANTIZED else coding_for(bits or DEFAULT_BITS).width + 1  # Scales add under one.
    return weights * width // 8


def width_that_fits(name: str, room: float, float_weights: int | None) -> str:
    """Returns a sentence on what would fit in so many bytes. `float_weights` is None for a quantized model."""
    if float_weights is None:
        return f"A file of {max(room, 0) / 1e9:.3g} GB or less would."
    if rounded_bytes(float_weights, None) <= room:
        return f"The default, --bits {DEFAULT_BITS}, would."
    for budget in _BUDGETS:
        if float_weights * budget / 8 <= room:
            command = f"bitmill quantize {shlex.quote(name)} -o DIR --bits-per-weight {budget} --calibration TEXT"
            return f"At {budget} bits it would: {command}"
    return "No width that is worth running would. Choose a smaller model."
