"""What the hook into ONNX Runtime knows of each operator: its schema, and how a node becomes steps."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from bitmill import checks
from bitmill.formats.onnx import nbits, qmoe
from bitmill.formats.onnx.qmoe import coding_of, scales_of
from bitmill.onnx.matmul_nbits import MatMulNBits
from bitmill.onnx.qmoe import QMoE, check_attributes
from bitmill.quant.coding import coding_for
from bitmill.runtime.plan import Step

Settings = dict[str, Any]


@dataclass(frozen=True)
class Built:
    steps: Callable[..., list[Step]]  # From the places of the output and of each activation.
    outputs: int
    widths: dict[str, int]  # Of each activation.


@dataclass(frozen=True)
class Operator:
    name: str
    inputs: tuple[str, ...]
    activations: tuple[str, ...]  # Inputs that change from run to run. The others are weights.
    attributes: dict[str, type]
    # (attributes, connected inputs): raises what is refused, and says how the result departs from stock.
    review: Callable[[Settings, Collection[str]], str | None]
    build: Callable[[Settings, str | None, bool], Built]  # (weights and attributes, kernel, session uses LUT)


def _review_matmul(attributes: Settings, connected: Collection[str]) -> None:
    if missing := [name for name in ("B", "scales", "K", "N", "block_size") if name not in (*attributes, *connected)]:
        raise ValueError(f"it lacks {', '.join(missing)}.")
    coding_for(attributes.get("bits", 4))
    checks.block_size(attributes["block_size"])


def _build_matmul(settings: Settings, kernel: str | None, uses_lut: bool) -> Built:
    op = MatMulNBits(**settings, kernel=kernel or ("auto" if uses_lut and settings.get("bits") == 2 else None))
    return Built(op._steps, settings["N"], {"A": settings["K"]})


def _review_moe(attributes: Settings, connected: Collection[str]) -> str | None:
    if "router_probs" not in connected:
        raise ValueError("it lacks router_probs.")
    check_attributes(attributes | dict.fromkeys(connected, True))
    if attributes.get("use_sparse_mixer"):
        return "uses the sparse mixer, which ONNX Runtime ignores. To match it, set use_sparse_mixer=0"
    widths = {coding_of(attributes, fc).name for fc in ("fc1", "fc2")}
    stock_normalizes = widths <= {2, 4, 8} and "router_weights" not in connected
    if stock_normalizes and not attributes.get("normalize_routing_weights"):
        return (
            "does not normalize its routing weights, as ONNX Runtime does. To match it, set normalize_routing_weights=1"
        )
    return None


def _build_moe(settings: Settings, kernel: str | None, uses_lut: bool) -> Built:
    for fc in ("fc1", "fc2"):  # Older exporters declare [E, K, N * bits / 8] over the usual bytes.
        weights = settings[f"{fc}_experts_weights"]
        (experts, rows, *_) = scales_of(settings, fc).shape
        bits = coding_of(settings, fc).width
        if weights.ndim == 3 and weights.shape[1] != rows and weights.shape[2] * 8 == rows * bits:
            settings = settings | {f"{fc}_experts_weights": weights.reshape(experts, rows, -1)}
    op = QMoE(**settings, kernel=kernel)
    hidden_size = op._mixture.hidden_size
    experts = op._mixture.experts
    return Built(op._steps, hidden_size, {"input": hidden_size, "router_probs": experts, "router_weights": experts})


MATMUL = Operator(
    "MatMulNBits",
    nbits.INPUTS,
    ("A",),
    dict.fromkeys(("K", "N", "bits", "block_size", "accuracy_level"), int),
    _review_matmul,
    _build_matmul,
)
QMOE = Operator(
    "QMoE",
    qmoe.INPUTS,
    qmoe.ACTIVATIONS,
    {
        **dict.fromkeys(("k", "block_size", "weights_prepacked", "accuracy_level", "expert_weight_bits"), int),
        **{f"fc{n}_expert_weight_bits": int for n in (1, 2, 3)},
        **dict.fromkeys(("swiglu_fusion", "swiglu_interleaved", "swiglu_limit_after_activation"), int),
        **dict.fromkeys(("normalize_routing_weights", "use_sparse_mixer"), int),
        **dict.fromkeys(("activation_alpha", "activation_beta", "swiglu_limit"), float),
        **dict.fromkeys(("activation_type", "quant_type"), str),
    },
    _review_moe,
    _build_moe,
)
OPERATORS = (MATMUL, QMOE)
