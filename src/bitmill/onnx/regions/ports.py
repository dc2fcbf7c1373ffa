"""Ties a region's plan to the inputs and outputs of the node that replaces it."""

import ctypes

import numpy as np

from bitmill.kernels.attention.host_cache import FLOAT_BITS
from bitmill.onnx.c_api import PROVIDER_VERSION, message
from bitmill.onnx.calling import give_null, nothing
from bitmill.onnx.regions import run
from bitmill.onnx.regions.plan import RegionPlan
from bitmill.onnx.regions.records import ABSENT, MAX_CACHES, CachePorts, Fused, Port, RegionOutput, StatePorts
from bitmill.onnx.regions.region import Region
from bitmill.onnx.runner import Runner
from bitmill.runtime.pool import function_address, yield_core
from bitmill.simd import jit
from bitmill.simd.records import FieldValue, Memory


def region_record(
    api: int | None, region: Region, built: RegionPlan, inputs: tuple[str, ...], outputs: tuple[str, ...]
) -> Memory:
    """`api` is the address of ONNX Runtime's table. A compiled model's library fills it in later."""

    def port(name: str | None) -> int:
        return inputs.index(name) if name else ABSENT

    caches = [
        {
            "past": port(past),
            "present": outputs.index(present),
            "kv_heads": each.heads.kv_heads,
            "columns": each.heads.size if each.cache_bits == FLOAT_BITS else each.heads.size * each.cache_bits // 8,
            "row_bytes": each.heads.size * each.cache_bits // 8,
            "window": each.window if each.evicts else 0,
        }
        for each in built.attentions
        for past, present in zip(each.past, each.present, strict=True)
    ]
    states: list[dict[str, FieldValue]] = [
        {
            "past": port(each.past[0]),
            "present": outputs.index(each.present[0]),
            "shape": np.array(each.shape, np.int64),
            "rank": len(each.shape),
        }
        for each in built.recurrences
    ]
    if max(len(caches), len(states)) > MAX_CACHES:
        raise ValueError(f"it has over {MAX_CACHES // 2} layers.")
    results = [
        {"index": i, "width": region.values[n].rows.columns} for i, n in enumerate(outputs) if n in region.values
    ]
    first = region.nodes[0]
    label = f"bitmill's {first.operator}, node {first.name!r}"
    width = region.rows.columns if region.rows else 0
    role = "A" if first.operator == "MatMulNBits" else "its input"
    shape = (f"a row of {width} values" if width else "an id") + " for each token"
    last_positions, total_length = region.lengths or (None, None)
    cosines, sines = region.fed_tables or (None, None)
    return Fused.fill(
        version=PROVIDER_VERSION,
        create_state=jit.native(give_null, 2),
        compute=jit.native(run.compute),
        release_state=jit.native(nothing),
        api=api,
        input_ports=Port.fill_array({"number": number} for number in range(len(inputs))),
        input_count=len(inputs),
        output_ports=Port.fill_array({"number": number} for number in range(len(outputs))),
        output_port_count=len(outputs),
        origin=port(region.origin),
        last_positions=port(last_positions),
        total_length=port(total_length),
        position_ids=port(region.position_ids),
        cosines=port(cosines),
        sines=port(sines),
        mask=port(region.mask),
        width=width,
        rank=region.rank,
        positions=built.positions[False],
        given_positions=built.positions[True],
        position_axes=region.position_axes,
        max_pairs=built.max_pairs,
        encoder_heads=region.encoder_heads,
        outputs=RegionOutput.fill_array(results),
        output_count=len(results),
        caches=CachePorts.fill_array(caches),
        cache_count=len(caches),
        states=StatePorts.fill_array(states),
        state_count=len(states),
        runner=Runner.of(built.plan, label),
        copy=function_address(ctypes.memmove),
        fill_bytes=function_address(ctypes.memset),
        yield_core=yield_core(),
        misshapen=message(label, f"{role} must have {shape}{', by sequence and position' * bool(region.rank)}."),
        bad_cache=message("bitmill's GroupQueryAttention", "seqlens_k, total_sequence_length and the cache disagree."),
        bad_state=message("bitmill's recurrent layer", "past_state does not have the shape of its layer and batch."),
        bad_position=message("bitmill's RoPE", "each token needs a position that is in cos_cache and sin_cache."),
        bad_mask=message("bitmill's attention", "the mask cannot be broadcast to [batch, heads, queries, keys]."),
    )
