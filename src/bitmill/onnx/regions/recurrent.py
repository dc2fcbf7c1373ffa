"""The operators of recurrent layers: LFM2's convolution, and gated DeltaNet."""

import math

from bitmill.graph import operations as ops
from bitmill.kernels.recurrent.scan import ScanHeads
from bitmill.kernels.rowwise.activation import Activation
from bitmill.onnx.graph_view import FLOAT32
from bitmill.onnx.regions.operations import CausalConv, DeltaRule
from bitmill.onnx.regions.reading import NodeReader
from bitmill.onnx.regions.terms import Constant, Term

_MAX_TAPS = 16
_FUNCTIONS = {"none": "identity", "silu": "silu", "swish": "silu"}


def causal_conv(r: NodeReader) -> None:
    r.only(ndim=(1,), dilation=(1,), state_window=(0,), channels_last=(0,), activation=tuple(_FUNCTIONS))
    r.only(state_update_capacity=(0,), state_channels_last=(-1, 0), state_length=(0,))
    r.only(input_channel_offset=(0,), input_channels=(0,))
    x = r.rows(0, forms=("transposed",))
    channels, one, taps = r.floats(1, rank=3).shape
    r.require((channels, one) == (x.columns, 1) and 1 < taps <= _MAX_TAPS, "weights of this shape")
    r.require(not r.node.input(2) or len(r.floats(2, rank=1)) == channels, "a bias of this shape")
    state = ((r.from_outside(3, FLOAT32),), (r.node.output(1),), (channels, taps - 1))
    settings = (r.node.input(1), r.node.input(2) or None, _FUNCTIONS[r.attribute("activation", "none")])
    r.give(r.region.add(CausalConv, [x], channels, *state, *settings), form="transposed")


def linear_attention(r: NodeReader) -> None:
    r.only(update_rule=("gated_delta",), state_window=(0,))
    r.attribute("chunk_size")  # Only a hint.
    key_heads, value_heads = r.attribute("q_num_heads", 0), r.attribute("kv_num_heads", 0)
    r.require(0 < key_heads <= value_heads and value_heads % key_heads == 0, "these numbers of heads")
    q = r.rows(0)
    k, v = r.rows(1, q.columns), r.rows(2)
    r.require(q.columns % (2 * key_heads) == v.columns % value_heads == 0, "heads of this size")
    heads = ScanHeads(key_heads, value_heads, q.columns // key_heads, v.columns // value_heads)
    match r.operand(4), r.operand(5):
        case Term("LinearAttentionGate", [dt, Constant(dt_bias), Constant(A), beta], gate, 0), Term(
            node=same, output=1
        ):
            vectors = [r.view.constants[name]().shape for name in (dt_bias, A)]
            widths = [each.columns for each in (dt, beta) if isinstance(each, ops.Rows)]
            r.require(gate is same and vectors == [(value_heads,)] * 2 and widths == [value_heads] * 2, "these gates")
        case _:
            raise r.refusal("a decay or a beta that is not from LinearAttentionGate")
    if (scale := r.attribute("scale") or 1 / math.sqrt(heads.key_size)) != 1:
        q = r.region.add(ops.Activate, [q], q.columns, "identity", 1, scale, None)
    r.share("rank", 3)
    state = ((r.from_outside(3, FLOAT32),), (r.node.output(1),), (value_heads, heads.key_size, heads.value_size))
    r.give(r.region.add(DeltaRule, [q, k, v, dt, beta], v.columns, *state, heads, A, dt_bias))


def gated_rms_norm(r: NodeReader) -> None:
    r.only(activation=("silu", "swish", "sigmoid"))
    x = r.rows(0)
    size = len(r.floats(1, rank=1))
    r.require(x.columns % size == 0, "weights of this shape")
    normed = r.region.add(ops.RmsNorm, [x], x.columns, r.node.input(1), r.attribute("epsilon", 1e-5), size, 1.0, True)
    function = "sigmoid" if r.attribute("activation") == "sigmoid" else "silu"
    r.give(r.region.add(ops.Glu, [r.rows(2, x.columns), normed], x.columns, Activation(function)))
