"""What the hook into ONNX Runtime knows of each operator: its schema, and how a node becomes steps."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from bitmill.base import checks
from bitmill.onnx.matmul_nbits import MatMulNBits, kernel_for
from bitmill.onnx.qmoe import QMoE, check_attributes
from bitmill.onnx.tensors import nbits, qmoe
from bitmill.onnx.tensors.qmoe import coding_of, scales_of
from bitmill.quant.coding import coding_for
from bitmill.runtime.step import Step

OperatorArguments = dict[str, Any]


KERNEL_SETTING = "bitmill.kernel"  # It also marks a session's options as registered.
LUT_SETTING = "mlas.use_lut_gemm"
BY_LEVEL = "default"


@dataclass(frozen=True)
class Choice:
    """What a session says about kernels."""

    kernel: str | None
    uses_lut: bool

    @staticmethod
    def of(setting: Callable[[str], str | None]) -> "Choice":
        kernel = setting(KERNEL_SETTING)
        return Choice(None if kernel == BY_LEVEL else kernel, setting(LUT_SETTING) == "1")


@dataclass(frozen=True)
class Built:
    steps: Callable[..., list[Step]]  # From the places of the output and of each activation.
    outputs: int
    widths: dict[str, int]  # Of each activation.
    kernel: str
    mixture: QMoE | None = None


@dataclass(frozen=True)
class Operator:
    name: str
    inputs: tuple[str, ...]
    activations: tuple[str, ...]  # Inputs that change from run to run. The others are weights.
    attributes: dict[str, type]
    # (attributes, connected inputs): raises what is refused, and says how the result departs from stock.
    review: Callable[[OperatorArguments, Collection[str]], str | None]
    build: Callable[[OperatorArguments, Choice], Built]  # From its weights and attributes.


def _review_matmul(attributes: OperatorArguments, connected: Collection[str]) -> None:
    if missing := [name for name in ("B", "scales", "K", "N", "block_size") if name not in (*attributes, *connected)]:
        raise ValueError(f"it lacks {', '.join(missing)}.")
    coding_for(attributes.get("bits", 4))
    checks.block_size(attributes["block_size"])


def matmul_kernel(attributes: OperatorArguments, choice: Choice) -> str:
    lossy_anyway = choice.uses_lut and attributes.get("bits") == 2
    return kernel_for(choice.kernel, attributes.get("accuracy_level", 0), lossy_anyway=lossy_anyway)


def _build_matmul(settings: OperatorArguments, choice: Choice) -> Built:
    op = MatMulNBits(**settings, kernel=matmul_kernel(settings, choice))
    return Built(op.steps, settings["N"], {"A": settings["K"]}, op.kernel)


def _review_moe(attributes: OperatorArguments, connected: Collection[str]) -> str | None:
    if "router_probs" not in connected:
        raise ValueError("it lacks router_probs.")
    node = attributes | dict.fromkeys(connected, True)
    check_attributes(node)
    if attributes.get("use_sparse_mixer"):
        return "uses the sparse mixer, which ONNX Runtime ignores. To match it, set use_sparse_mixer=0"
    if qmoe.uses_main_kernel(node) and "router_weights" not in node and not qmoe.normalizes(node):
        return "follows normalize_routing_weights=0, which ONNX Runtime ignores. To match it, set it to 1"
    return None


def _build_moe(settings: OperatorArguments, choice: Choice) -> Built:
    for fc in ("fc1", "fc2"):  # Older exporters declare [E, K, N * bits / 8] over the usual bytes.
        weights = settings[f"{fc}_experts_weights"]
        (experts, rows, *_) = scales_of(settings, fc).shape
        bits = coding_of(settings, fc).width
        if weights.ndim == 3 and weights.shape[1] != rows and weights.shape[2] * 8 == rows * bits:
            settings = settings | {f"{fc}_experts_weights": weights.reshape(experts, rows, -1)}
    return _built(QMoE(**settings, kernel=choice.kernel))


def _build_float_moe(settings: OperatorArguments, choice: Choice) -> Built:
    no_scales: OperatorArguments = {"fc1_scales": None, "fc2_scales": None}
    return _built(QMoE(**no_scales, **settings, kernel="float"))


def _built(op: QMoE) -> Built:
    hidden_size = op.mixture.hidden_size
    experts = op.mixture.experts
    widths = {"input": hidden_size, "router_probs": experts, "router_weights": experts}
    return Built(op.steps, hidden_size, widths, op.kernel, op)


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
    qmoe.ATTRIBUTES,
    _review_moe,
    _build_moe,
)
MOE = Operator("MoE", qmoe.FLOAT_INPUTS, qmoe.ACTIVATIONS, qmoe.ATTRIBUTES, lambda *_: None, _build_float_moe)
OPERATORS = (MATMUL, QMOE)  # Those that can run by themselves.
