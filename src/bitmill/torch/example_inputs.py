"""Runs a module on example inputs, to learn which errors in each matrix would matter."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from bitmill.engine.rounding.moments import low_rank_moments
from bitmill.ops.guided import Guide
from bitmill.quant.floats import Floats

MAX_ROWS = 2048  # That are kept of each matrix's inputs, from one call. More would add little.

ExampleInputs: TypeAlias = Tensor | tuple[Any, ...] | Mapping[str, Any]


def guides_of(module: nn.Module, parts: Iterable[nn.Module], example_inputs: ExampleInputs) -> dict[nn.Module, Guide]:
    """A part that the example does not reach gets no guide."""
    found: dict[nn.Module, list[Guide]] = defaultdict(list)

    def observe(part: nn.Module, arguments: tuple[Any, ...]) -> None:
        if arguments and isinstance(x := arguments[0], Tensor) and x.numel():
            rows = x.detach().reshape(-1, x.shape[-1])
            found[part].append(_guide(rows[:: -(-len(rows) // MAX_ROWS)].float().numpy()))

    with ExitStack() as stack, torch.no_grad():
        for each in module.modules():  # So that the run changes no statistics, and drops nothing out.
            stack.callback(setattr, each, "training", each.training)
        module.eval()
        for part in parts:
            stack.enter_context(part.register_forward_pre_hook(observe))
        if isinstance(example_inputs, Mapping):
            module(**example_inputs)
        else:
            module(*example_inputs if isinstance(example_inputs, tuple) else [example_inputs])
    # A part that runs twice has inputs of two kinds, and is best rounded to nearest.
    return {part: guides[0] for part, guides in found.items() if len(guides) == 1}


def _guide(x: Floats) -> Guide:
    if not np.isfinite(x).all():
        raise ValueError("The module gives values that are not finite on example_inputs. Give ordinary ones.")
    moments = low_rank_moments(x)
    return Guide(moments.diagonal, moments.directions, np.ones_like(moments.diagonal))
