"""GroupQueryAttention, RotaryEmbedding and MRotaryEmbedding."""

from dataclasses import replace
from itertools import accumulate

from bitmill.graph import operations as ops
from bitmill.kernels.attention.host_cache import FLOAT_BITS
from bitmill.kernels.attention.pages import LARGEST_HEAD, Heads
from bitmill.onnx.graph_view import FLOAT32, INT8, INT32, INT64, UINT8
from bitmill.onnx.regions.operations import HEAD_MULTIPLE, GroupQuery, RopeTables, TableRope
from bitmill.onnx.regions.reading import NodeReader

_SINKS = 11
_CACHE_SCALES = (12, 13)
_CACHE_TYPES = {FLOAT_BITS: FLOAT32, 8: INT8, 4: UINT8}
_AXES = 3  # Of M-RoPE: time, height and width.


def group_query_attention(r: NodeReader) -> None:
    queries = r.attribute("num_heads", 0)
    kv_heads = r.attribute("kv_num_heads", 0)
    r.require(0 < kv_heads <= queries and queries % kv_heads == 0, "these numbers of heads")
    r.only(causal=(1,), qk_output=(0,), smooth_softmax=(-1, 0))
    r.attribute("qk_norm_epsilon")  # For inputs that are not read.
    q = r.rows(0)
    is_packed = not r.node.input(1)
    size, spare = divmod(q.columns, queries + 2 * kv_heads * is_packed)
    r.require(not spare and size % HEAD_MULTIPLE == 0 and size <= LARGEST_HEAD, "heads of this size")
    widths = [queries * size, kv_heads * size, kv_heads * size]
    if is_packed:
        starts = zip(accumulate(widths, initial=0), widths, strict=False)
        q, k, v = [r.region.add(ops.Slice, [q], width, first) for first, width in starts]
    else:
        k, v = r.rows(1, widths[1]), r.rows(2, widths[2])

    interleaved = bool(r.attribute("rotary_interleaved"))
    if r.attribute("do_rotary"):
        tables = _constant_tables(r, 7, size, by_ids=False) if r.is_constant(7) else _fed_tables(r, 7)
        q, k = (r.region.add(TableRope, [rows], rows.columns, tables, size, interleaved) for rows in (q, k))
    cache_bits, cache_scales = _quantization(r, widths[1])
    past = tuple(r.from_outside(index, _CACHE_TYPES[cache_bits]) for index in (3, 4))
    r.share("lengths", (r.from_outside(5, INT32), r.from_outside(6, INT32)))
    r.share("rank", 3)
    r.require(not r.node.input(_SINKS) or len(r.floats(_SINKS, rank=1)) == queries, "sinks of this shape")
    window = r.attribute("local_window_size", -1)
    softcap = r.attribute("softcap", 0.0)
    r.require(window != 0 and softcap >= 0, "an empty window or a negative softcap")
    evicts = bool(r.attribute("sliding_window_cache"))
    r.require(window > 0 or not evicts, "a windowed cache without a window")
    settings = (
        past,
        (r.node.output(1), r.node.output(2)),
        Heads(queries, kv_heads, size),
        r.attribute("scale") or size**-0.5,
        window if window > 0 else None,
        softcap,
        r.node.input(_SINKS) or None,
        evicts,
        cache_bits,
        cache_scales,
    )
    r.give(r.region.add(GroupQuery, [q, k, v], widths[0], *settings))


def _quantization(r: NodeReader, channels: int) -> tuple[int, tuple[str, ...]]:
    """Returns the bits of the cache's numbers, and the names of its scales."""
    kind = r.attribute("k_quant_type", "NONE")
    r.require(r.attribute("v_quant_type", "NONE") == kind, "keys and values that are quantized differently")
    if kind == "NONE":
        r.only(kv_cache_bit_width=(0,))
        return FLOAT_BITS, ()
    bits = r.attribute("kv_cache_bit_width")
    r.require(bits in (4, 8), f"kv_cache_bit_width={bits}")
    for scales in map(r.constant, _CACHE_SCALES):
        fits = scales.size == {"PER_TENSOR": 1, "PER_CHANNEL": channels}.get(kind) and scales.dtype == "float32"
        r.require(fits and bool((scales > 0).all()), "these scales of its cache")
    return bits, tuple(map(r.node.input, _CACHE_SCALES))


def rotary_embedding(r: NodeReader) -> None:
    x = r.rows(0)
    r.only(is_packed_batching=(0,), scale=(1.0,))
    rope_dimensions = 2 * r.floats(2, rank=2).shape[1]
    r.only(rotary_embedding_dim=(0, rope_dimensions))
    size = x.columns // heads if (heads := r.attribute("num_heads")) else rope_dimensions
    r.require(size > 0 and x.columns % size == 0, "heads of this size")
    r.require(size == rope_dimensions or bool(r.attribute("rotary_embedding_dim")), "tables narrower than the heads")
    r.share("position_ids", r.from_outside(1, INT64))
    r.share("rank", 3)
    axes = _axes(r, rope_dimensions // 2) if r.node.operator == "MRotaryEmbedding" else ()
    r.share("position_axes", _AXES if axes else 1)
    tables = replace(_constant_tables(r, 2, size, by_ids=True), axes=axes)
    r.give(r.region.add(TableRope, [x], x.columns, tables, size, bool(r.attribute("interleaved"))))


def _axes(r: NodeReader, pairs: int) -> tuple[int, ...]:
    r.only(mrope_layout=(0, 1))
    counts = r.attribute("mrope_section")
    r.require(isinstance(counts, list) and len(counts) == _AXES and min(counts) >= 0, "this mrope_section")
    r.require(sum(counts) == pairs, "this mrope_section")
    if r.attribute("mrope_layout"):
        return tuple(pair % _AXES if pair < _AXES * counts[pair % _AXES] else 0 for pair in range(pairs))
    return tuple(axis for axis, count in enumerate(counts) for _ in range(count))


def _constant_tables(r: NodeReader, cosines: int, size: int, *, by_ids: bool) -> RopeTables:
    """The sines are the next input."""
    shape = r.floats(cosines, rank=2).shape
    r.require(r.floats(cosines + 1, rank=2).shape == shape and 2 * shape[1] <= size, "tables of this shape")
    return RopeTables(r.node.inputs[cosines], r.node.inputs[cosines + 1], by_ids)


def _fed_tables(r: NodeReader, cosines: int) -> RopeTables:
    """Phi chooses its tables by the length of the text."""
    names = (r.from_outside(cosines, FLOAT32), r.from_outside(cosines + 1, FLOAT32))
    r.share("fed_tables", names)
    return RopeTables(*names, by_ids=False)
