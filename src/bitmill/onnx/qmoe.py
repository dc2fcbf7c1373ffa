"""com.microsoft.QMoE."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bitmill.base import checks
from bitmill.kernels.experts.routing import Router
from bitmill.onnx.matmul_nbits import kernel_for
from bitmill.onnx.tensors.qmoe import FP8_INPUTS, coding_of, normalizes, read_projection, ties_to_lower
from bitmill.ops import arrays
from bitmill.ops.moe import check_activation, kernel_names, make_mixture
from bitmill.ops.route import check_k
from bitmill.quant.floats import Floats
from bitmill.quant.quantized import Quantized, gate_and_up_rows
from bitmill.runtime.places import Argument, Buffer, Place
from bitmill.runtime.plan import Plan
from bitmill.runtime.step import Step
from bitmill.simd.types import I32

_ACTIVATIONS = ("relu", "relu2", "gelu", "silu", "identity", "swiglu", "geglu")


class QMoE:
    """A routed mixture of experts, with ONNX Runtime's inputs and attributes as NumPy arrays and numbers.

    `kernel=None` means "auto" at `accuracy_level=4`, and for 2- or 8-bit blocks and FP4; else "float".
    """

    def __init__(
        self,
        *,
        fc1_experts_weights: ArrayLike,
        fc1_scales: ArrayLike,
        fc2_experts_weights: ArrayLike,
        fc2_scales: ArrayLike,
        fc1_experts_bias: ArrayLike | None = None,
        fc2_experts_bias: ArrayLike | None = None,
        fc3_experts_weights: ArrayLike | None = None,
        fc3_scales: ArrayLike | None = None,
        fc3_experts_bias: ArrayLike | None = None,
        fc1_zero_points: ArrayLike | None = None,
        fc2_zero_points: ArrayLike | None = None,
        fc3_zero_points: ArrayLike | None = None,
        fc1_global_scale: ArrayLike | None = None,
        fc2_global_scale: ArrayLike | None = None,
        k: int = 1,
        expert_weight_bits: int = 4,
        fc1_expert_weight_bits: int | None = None,
        fc2_expert_weight_bits: int | None = None,
        fc3_expert_weight_bits: int | None = None,
        block_size: int | None = None,
        quant_type: str = "int",
        weights_prepacked: int = -1,
        activation_type: str = "relu",
        activation_alpha: float = 1.0,
        activation_beta: float = 0.0,
        swiglu_fusion: int = 0,
        swiglu_limit: float | None = None,
        swiglu_limit_after_activation: int = 0,
        normalize_routing_weights: int | None = None,
        use_sparse_mixer: int = 0,
        accuracy_level: int = 0,
        kernel: str | None = None,
        **refused: object,
    ) -> None:
        given = dict(locals())
        if unknown := refused.keys() - {*FP8_INPUTS, "swiglu_interleaved"}:
            raise TypeError(f"QMoE has no input or attribute {unknown.pop()!r}.")
        node = {name: value for name, value in (given | refused).items() if value is not None}
        check_attributes(node)
        fusion = swiglu_fusion
        has_fc3 = fc3_experts_weights is not None

        def read(fc: str) -> tuple[Quantized, Floats | None]:
            name = f"{fc}_experts_weights"
            is_float = given[f"{fc}_scales"] is None and checks.is_float(np.asarray(given[name]).dtype)
            weights = arrays.weights(name, given[name]) if is_float else read_projection(given, fc)
            return weights, arrays.bias(f"{fc}_experts_bias", given[f"{fc}_experts_bias"], weights.shape[:2])

        (fc1, bias) = read("fc1")
        down = read("fc2")
        intermediate_size = down[0].shape[-1]
        if fusion:
            halves = gate_and_up_rows(2 * intermediate_size, interleaved=fusion == 1)
            first = [(fc1.take(rows), None if bias is None else bias[rows]) for rows in halves]
        else:
            first = [(fc1, bias), *([read("fc3")] if has_fc3 else [])]

        self._k = check_k(k, fc1.shape[0])
        self._normalizes_softmax = normalizes(node)
        self._normalizes_given = normalizes(node | {"router_weights": True})
        self._ties_to_lower = ties_to_lower(node)
        self._sparse_mixer = bool(use_sparse_mixer)
        swiglu = (activation_alpha, activation_beta, swiglu_limit) if activation_type == "swiglu" else (1, 0, None)
        activation = check_activation(activation_type.replace("geglu", "gelu"), *swiglu, gated=len(first) == 2)
        lossy = any(w.coding.levels or (w.block_size and w.bits in (2, 8)) for w, _ in (*first, down))
        gate = first[0] if len(first) == 2 else (None, None)
        self.mixture = make_mixture(
            gate, first[-1], down, activation, kernel_for(kernel, accuracy_level, lossy_anyway=lossy)
        )
        self._plans: dict[bool, Plan] = {}
        self._plan(weighted=False)

    @property
    def kernel(self) -> str:
        """The kernel really used, or several joined by "+"."""
        return kernel_names(self.mixture)

    def __call__(
        self, input: ArrayLike, router_probs: ArrayLike, router_weights: ArrayLike | None = None
    ) -> NDArray[Any]:
        """`input` is [..., H]. The others are [tokens, E], and `router_probs` holds logits."""
        x = arrays.activations("input", input, self.mixture.hidden_size)
        tokens = math.prod(x.shape[:-1])
        routing = [self._per_expert("router_probs", router_probs, tokens)]
        if router_weights is not None:
            routing.append(self._per_expert("router_weights", router_weights, tokens))
        result = np.empty(x.shape, arrays.FLOAT32)
        self._plan(router_weights is not None)(tokens, result, arrays.as_float32(x), *routing)
        return arrays.deliver(result, x.dtype)

    def _per_expert(self, name: str, value: ArrayLike, tokens: int) -> Floats:
        array = checks.floats(name, value)
        checks.require_shape(name, array, (tokens, self.mixture.experts), "tokens by experts")
        return arrays.as_float32(array)

    def steps(self, y: Place, x: Place, logits: Place, given_weights: Place | None = None) -> list[Step]:
        if given_weights and self._sparse_mixer:
            raise ValueError("router_weights and use_sparse_mixer=1 both set the experts' weights. Use one.")
        scoring = "given" if given_weights else "sparsemixer" if self._sparse_mixer else "softmax"
        normalize = self._normalizes_given if given_weights else self._normalizes_softmax
        router = Router(self.mixture.experts, self._k, scoring, normalize, ties_to_lower=self._ties_to_lower)
        return self._routed(router, y, x, logits, given_weights)

    def sigmoid_steps(self, bias: Floats | None, y: Place, x: Place, logits: Place) -> list[Step]:
        """Routes by the logits' sigmoids, as a graph around the node does."""
        return self._routed(
            Router(self.mixture.experts, self._k, "sigmoid", bias=bias, ties_to_lower=True), y, x, logits
        )

    def _routed(
        self, router: Router, y: Place, x: Place, logits: Place, given_weights: Place | None = None
    ) -> list[Step]:
        chosen = Buffer(self._k, I32)
        weights = Buffer(self._k)
        return [router.step(logits, chosen, weights, given_weights), self.mixture.step(x, chosen, weights, y)]

    def _plan(self, weighted: bool) -> Plan:
        if weighted not in self._plans:
            sizes = [self.mixture.hidden_size] * 2 + [self.mixture.experts] * (1 + weighted)
            arguments = list(map(Argument, sizes))
            self._plans[weighted] = Plan(self.steps(*arguments), *arguments)
        return self._plans[weighted]

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_plans": {}}


def check_attributes(given: dict[str, Any]) -> None:
    """Refuses all that can be refused without the weights. `given` also names the inputs that are present."""
    if "swiglu_interleaved" in given:
        fusion = 1 if given["swiglu_interleaved"] else 2
        raise ValueError(f"swiglu_interleaved is retired. Use swiglu_fusion={fusion} in its place.")
    if given.get("swiglu_limit_after_activation"):
        raise ValueError("swiglu_limit_after_activation=1 is not supported: bitmill clamps before the activation.")
    if fp8 := [name for name in FP8_INPUTS if name in given]:
        raise ValueError(f"{fp8[0]} is for FP8 activations, which bitmill does not run.")
    for flag in ("normalize_routing_weights", "use_sparse_mixer"):
        if given.get(flag, 0) not in (0, 1):
            raise ValueError(f"{flag} must be 0 or 1, not {given[flag]!r}.")
    if given.get("use_sparse_mixer") and given.get("k") != 2:
        raise ValueError(f"use_sparse_mixer=1 needs k=2, not k={given.get('k', 1)}.")

    codings = {fc: coding_of(given, fc) for fc in ("fc1", "fc2", "fc3")}
    activation = given.get("activation_type", "relu")
    fusion = checks.integer("swiglu_fusion", given.get("swiglu_fusion", 0), 0, 2)
    fc3_inputs = [name for name in given if name.startswith("fc3") and "bits" not in name]
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation_type must be one of {', '.join(map(repr, _ACTIVATIONS))}, not {activation!r}.")
    if fusion and not activation.endswith("glu"):
        raise ValueError(f"swiglu_fusion={fusion} needs activation_type 'swiglu' or 'geglu', not {activation!r}.")
    if fusion and fc3_inputs:
        raise ValueError(f"swiglu_fusion={fusion} puts the up rows in FC1, so there can be no fc3 inputs. Use 0.")
    if fusion and "fc3_expert_weight_bits" in given and codings["fc3"] != codings["fc1"]:
        raise ValueError("With swiglu_fusion, FC3 is part of FC1, so fc3_expert_weight_bits must equal its width.")
    if activation.endswith("glu") and not fusion and "fc3_experts_weights" not in given:
        raise ValueError(f"activation_type={activation!r} needs fc3_experts_weights, or swiglu_fusion=1 or 2.")
    if fc3_inputs and "fc3_experts_weights" not in given:
        raise ValueError(f"{fc3_inputs[0]} needs fc3_experts_weights.")
