"""What a block of experts from transformers becomes."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bitmill.kernels.experts.mixture import Mixture
from bitmill.kernels.matmul.packed import Packed
from bitmill.kernels.rowwise.activation import Activation
from bitmill.ops.moe import MoE
from bitmill.quant.quantized import gate_and_up_rows
from bitmill.torch.matrix import MatrixOperator, floats_of, handle_for, like, needs_gradient, owner_of
from bitmill.torch.state import HoldsPacked
from bitmill.torch.threads import on_torch_threads

_MARKS = ("has_gate", "has_bias", "is_transposed", "is_concatenated")  # That transformers gives such a block.
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}


def is_experts(module: nn.Module) -> bool:
    return all(hasattr(module, mark) for mark in _MARKS) and "down_proj" in dict(module.named_parameters(recurse=False))


def projections(block: Any) -> Iterator[tuple[str, Tensor, Tensor | None]]:
    """Each one's name, its weights as [E, N, K], and its bias."""
    if getattr(block, "has_post_expert_norm", False):
        raise ValueError("its experts each end in a norm, which bitmill does not run. List it in skip.")
    for name in ("gate_up_proj" if block.has_gate else "up_proj", "down_proj"):
        weights = getattr(block, name).transpose(1, 2) if block.is_transposed else getattr(block, name)
        bias = getattr(block, f"{name}_bias") if block.has_bias else None
        if name != "gate_up_proj":
            yield name.removesuffix("_proj"), weights, bias
            continue
        rows = gate_and_up_rows(weights.shape[1], interleaved=not block.is_concatenated)
        for part, own in zip(("gate", "up"), rows, strict=True):
            yield part, weights[own], None if bias is None else bias[own]


class QuantizedExperts(HoldsPacked):
    """All the experts run as one native call if there is no gradient to keep.

    Else they run one by one, through PyTorch.
    """

    FLOAT_NAMES = ("down_proj", "up_proj", "gate_up_proj", "down_proj_bias", "up_proj_bias", "gate_up_proj_bias")

    def become(self, packed: dict[str, Packed], original: type[nn.Module], dtype: torch.dtype) -> None:
        block = copy.copy(self)  # For the activation, which is a method of the original class.
        block.__class__ = original
        self._block = (block,)
        self._activation = self._known_activation("gate" in packed)
        self.take(packed)

    def packed(self) -> dict[str, Packed]:
        return dict(self.stacks.packed)

    def take(self, packed: dict[str, Packed]) -> None:
        self.stacks = _Stacks(packed, self._activation)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if self._activation is None or needs_gradient(hidden_states, top_k_weights):
            return _one_by_one(self, hidden_states, top_k_index, top_k_weights)
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return _experts(hidden_states, top_k_index, top_k_weights, self.stacks.handle)
        return self.stacks.mix(hidden_states, top_k_index, top_k_weights)

    def activated(self, *gate_and_up: Tensor) -> Tensor:
        (block,) = self._block
        if len(gate_and_up) == 1:
            return block.act_fn(*gate_and_up)
        return block._apply_gate(torch.stack(gate_and_up, -2 if block.is_concatenated else -1).flatten(-2))

    def _known_activation(self, is_gated: bool) -> Activation | None:
        """The one of bitmill's that gives the block's own results, if any."""
        gate, up = torch.cartesian_prod(*[torch.sinh(torch.linspace(-7, 7, 40, dtype=torch.float64))] * 2).T
        if not is_gated:
            found = self.activated(gate)
            return next((Activation(n) for n, f in _FUNCTIONS.items() if torch.allclose(found, f(gate))), None)
        formulas = {Activation(name): function(gate) * up for name, function in _FUNCTIONS.items()}
        if isinstance(limit := getattr(self, "limit", None), int | float):
            alpha = float(getattr(self, "alpha", 1))
            g = gate.clamp(max=limit)
            for beta in (0.0, 1.0):
                expected = g * torch.sigmoid(alpha * g) * (up.clamp(-limit, limit) + beta)
                formulas[Activation("swiglu", alpha, beta, limit)] = expected
        found = self.activated(gate[None], up[None])[0]
        return next((activation for activation, expected in formulas.items() if torch.allclose(found, expected)), None)


class _Stacks:
    def __init__(self, packed: dict[str, Packed], activation: Activation | None) -> None:
        self.packed = packed
        self.handle = handle_for(self)
        self._activation = activation
        self._matrices: dict[tuple[str, int], MatrixOperator] = {}
        gate = [packed["gate"]] if "gate" in packed else []
        mixture = Mixture(gate, [packed["up"]], [packed["down"]], activation or Activation("identity"))
        self._layer = MoE.of_mixture(mixture)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Stacks, (self.packed, self._activation)

    def mix(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        return like(x, on_torch_threads(self._layer, floats_of(x), experts.numpy(), floats_of(weights)))

    def matrix(self, name: str, expert: int) -> MatrixOperator:
        if (name, expert) not in self._matrices:
            self._matrices[name, expert] = MatrixOperator(self.packed[name].matrix(expert))
        return self._matrices[name, expert]


def _each_expert(block: QuantizedExperts, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    stacks = block.stacks
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in experts.unique().tolist():
        tokens, places = torch.where(experts == expert)
        own = x[tokens].float()
        hidden = block.activated(*(stacks.matrix(name, expert)(own) for name in stacks.packed if name != "down"))
        total = total.index_add(0, tokens, stacks.matrix("down", expert)(hidden) * weights[tokens, places, None])
    return total.to(x.dtype)


def _mix(x: Tensor, experts: Tensor, weights: Tensor, handle: Tensor) -> Tensor:
    return owner_of(handle).mix(x, experts, weights)


_one_by_one = torch.compiler.disable(_each_expert)  # Its shapes depend on the routing.
_experts = torch.library.custom_op("bitmill::experts", _mix, mutates_args=())
_experts.register_fake(lambda x, *_: x.new_empty(x.shape))
