"""Quantizes a model block by block, each against what the quantized blocks before it produce.

Two streams of hidden states advance together: the float model's, and the quantized one's. Before a
matrix is rounded, it is moved towards the weights that turn the quantized stream's inputs into the
float stream's outputs. So each block takes back what it can of the errors so far.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from bitmill.calibration.blocks import Block, Branch, Key, Share, first_emphasis, importance, normed
from bitmill.calibration.layers import blocks_of
from bitmill.calibration.rotation import Rotated
from bitmill.calibration.rounding import Encoding, Hessian
from bitmill.calibration.windows import Sequences
from bitmill.checkpoints.stored import Shard
from bitmill.formats.lazy import Tensor
from bitmill.quant.floats import Floats

# How far to move a matrix towards its fit, which is partly fitted to chance.
_TRUST = 0.7

Fitted = dict[Key, Tensor]


def fit(
    model: Rotated,
    text: Sequences,
    encodings: Mapping[Key, Encoding],
    table: Hessian,
    advance: Callable[[], None],
) -> Iterator[Shard]:
    """`table` is the embedding's Hessian. Calls `advance` after each block."""
    graph = model.graph
    floats = model.embedding()
    rounded = table.round(floats, encodings[Key("embedding")])
    streams = _Streams(*(w[text.ids] * np.float32(graph.embedding.scale) for w in (floats, rounded.floats)))
    yield {"embedding": rounded.codes}
    del floats, rounded
    for layer in range(len(graph.layer_stages)):
        own = model.layer(layer)
        fitted = Fitted()
        for block in blocks_of(model, layer, own, text.lengths):
            fitted |= _fit_block(block, streams, encodings)
            advance()
        yield {**own, **_gathered(fitted)}

    output: dict[str, Tensor] = dict(last := model.output())
    x = (normed(streams.exact, model.last_norm), normed(streams.rounded, model.last_norm))
    inputs = _Inputs(*x, np.ones(len(text.ids), np.float32))
    if graph.is_tied:
        output["before_head"] = _half(inputs.fitted(last["before_head"]))
    else:
        output["head"] = inputs.hessian.round(inputs.fitted(last["head"]), encodings[Key("head")]).codes
    yield output


@dataclass(frozen=True)
class _Streams:
    exact: Floats
    rounded: Floats


class _Inputs:
    """What a matrix gets in the two streams."""

    def __init__(self, exact: Floats, rounded: Floats, emphasis: Floats) -> None:
        self.hessian = Hessian.of(rounded, emphasis)
        self._weighted = rounded * emphasis[:, None]
        self._errors = (exact - rounded).T @ self._weighted

    def fitted(self, weights: Floats, owed: Floats | None = None) -> Floats:
        """`owed` is what the outputs should give besides the float stream's."""
        products = weights @ self._errors
        if owed is not None:
            products += owed.T @ self._weighted
        return weights + np.float32(_TRUST) * self.hessian.solve(products)


def _fit_block(block: Block, streams: _Streams, encodings: Mapping[Key, Encoding]) -> Fitted:
    """Advances both streams. Both follow the float model's routing."""
    x = _Streams(normed(streams.exact, block.residual.norm), normed(streams.rounded, block.residual.norm))
    shares = block.shares(x.exact)
    drift = streams.exact - streams.rounded
    inners = block.forward(streams.exact, x.exact, shares)
    matters = importance(streams.exact)
    all_gains = np.full(len(drift), np.finfo(np.float32).tiny)
    for share in shares:
        all_gains[share.rows] += share.gains**2

    def fit_branch(branch: Branch, share: Share, inner: Floats) -> tuple[Fitted, Floats]:
        rows = share.rows
        owed = drift[rows] * (share.gains / all_gains[rows])[:, None]  # The least that adds up to the drift.
        given = _Streams(x.exact[rows], x.rounded[rows])
        fitted, y = _fit_branch(
            branch, given, inner, owed, share.emphasis * matters[rows], encodings, block.is_attention
        )
        return fitted, y * share.gains[:, None]

    fitted = Fitted()
    for share, (own, change) in zip(shares, block.map(fit_branch, shares, inners), strict=True):
        streams.rounded[share.rows] += change
        fitted |= own
    if block.router:
        fitted[block.router.key] = _half(
            _Inputs(x.exact, x.rounded, np.ones_like(matters)).fitted(block.router.weights)
        )
    return fitted


def _fit_branch(
    branch: Branch,
    x: _Streams,
    exact_inner: Floats,
    owed: Floats,
    emphasis: Floats,
    encodings: Mapping[Key, Encoding],
    is_attention: bool,
) -> tuple[Fitted, Floats]:
    """Also returns the quantized branch's outputs."""
    emphasis = emphasis / emphasis.mean()
    if not is_attention:  # The most active neurons are rounded first, while many others can still make up for them.
        order = np.argsort(-emphasis @ np.square(exact_inner), kind="stable")
        branch = branch.in_order(order)
        exact_inner = exact_inner.take(order, axis=1)
    inputs = _Inputs(x.exact, x.rounded, first_emphasis(emphasis, is_attention))
    first = {m.key: inputs.hessian.round(inputs.fitted(m.weights), encodings[m.key]) for m in branch.first}
    inner = branch.with_weights({key: rounded.floats for key, rounded in first.items()}).inner(x.rounded)
    inputs = _Inputs(exact_inner, inner, emphasis)
    last = inputs.hessian.round(inputs.fitted(branch.last.weights, owed), encodings[branch.last.key])

    fitted: Fitted = {key: rounded.codes for key, rounded in (first | {branch.last.key: last}).items()}
    fitted |= {Key(f"{m.key.name}_bias", m.key.expert): m.bias for m in branch.first if m.bias is not None}
    return fitted, replace(branch.last, weights=last.floats)(inner)


def _gathered(fitted: Fitted) -> dict[str, Tensor | list[Tensor]]:
    """Experts' matrices become a list, and their biases one array."""
    listed: dict[str, list[Tensor]] = {}
    for key, tensor in fitted.items():
        if key.expert is not None:
            listed.setdefault(key.name, []).append(tensor)
    stacked = {name: np.array(each) if name.endswith("_bias") else each for name, each in listed.items()}
    return stacked | {key.name: tensor for key, tensor in fitted.items() if key.expert is None}


def _half(weights: Floats) -> NDArray[np.float16]:
    return weights.astype(np.float16)
