"""Ties a region's plan to the inputs and outputs of the node that replaces it."""

import ctypes

from bitmill.onnx.c_api import PROVIDER_VERSION, Api, message
from bitmill.onnx.calling import give_null, nothing
from bitmill.onnx.placement import creation
from bitmill.onnx.regions import run
from bitmill.onnx.regions.plan import RegionPlan
from bitmill.onnx.regions.region import Region
from bitmill.onnx.runner import Runner
from bitmill.runtime.pool import function_address, yield_core
from bitmill.simd import jit
from bitmill.simd.records import Memory


def region_record(
    api: Api, region: Region, built: RegionPlan, inputs: tuple[str, ...], outputs: tuple[str, ...]
) -> Memory:
    def port(name: str | None) -> int:
        return inputs.index(name) if name else run.ABSENT

    caches = [
        {
            "past": port(past),
            "present": outputs.index(present),
            "kv_heads": each.heads.kv_heads,
            "head_size": each.heads.size,
        }
        for each in built.attentions
        for past, present in zip(each.past, each.present, strict=True)
    ]
    if len(caches) > run.MAX_CACHES:
        raise ValueError(f"it has over {run.MAX_CACHES // 2} layers of attention.")
    results = [
        {"index": i, "width": region.values[n].rows.columns} for i, n in enumerate(outputs) if n in region.values
    ]
    first = region.nodes[0]
    label = f"bitmill's {first.operator}, node {first.name!r}"
    width = region.rows.columns if region.rows else 0
    role = "A" if first.operator == "MatMulNBits" else "its input"
    shape = (f"a row of {width} values" if width else "an id") + " for each token"
    last_positions, total_length = region.lengths or (None, None)
    return run.Fused.fill(
        version=PROVIDER_VERSION,
        create_state=jit.native(give_null, 2),
        compute=jit.native(run.compute),
        release_state=jit.native(nothing),
        api=None if creation.save else api.address,  # A compiled model's library fills it in.
        input_ports=run.Port.fill_array({"number": number} for number in range(len(inputs))),
        input_count=len(inputs),
        output_ports=run.Port.fill_array({"number": number} for number in range(len(outputs))),
        output_port_count=len(outputs),
        origin=port(region.origin),
        last_positions=port(last_positions),
        total_length=port(total_length),
        position_ids=port(region.position_ids),
        width=width,
        rank=region.rank,
        positions=built.positions[False],
        given_positions=built.positions[True],
        outputs=run.RegionOutput.fill_array(results),
        output_count=len(results),
        caches=run.CachePorts.fill_array(caches),
        cache_count=len(caches),
        runner=Runner.of(built.plan, label),
        copy=function_address(ctypes.memmove),
        fill_bytes=function_address(ctypes.memset),
        yield_core=yield_core(),
        misshapen=message(label, f"{role} must have {shape}{', by sequence and position' * bool(region.rank)}."),
        bad_cache=message("bitmill's GroupQueryAttention", "seqlens_k, total_sequence_length and the cache disagree."),
        bad_position=message("bitmill's RoPE", "each token needs a position that is in cos_cache and sin_cache."),
    )
