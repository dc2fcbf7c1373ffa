"""Targets that this CPU may lack: their tiles are run, and their machine code is read."""

import dataclasses
import re

import numpy as np
import pytest
from digest import digest
from support import random_trellis, random_weights

import bitmill
from bitmill.kernels.attention import dense, index, pages, rope, rope_tables
from bitmill.kernels.attention import flash as attention
from bitmill.kernels.experts import mixture, routing
from bitmill.kernels.matmul import (
    hadamard,
    heads,
    linear,
    matrix_unit,
    packer,
    shortlist,
    trellis_panels,
    trellis_tables,
)
from bitmill.kernels.matmul.layout import SHORT_DOT, WINOGRAD_DOT, Layout, lines
from bitmill.kernels.matmul.packed import KERNELS, module_of
from bitmill.kernels.quantize import beam, encode, feedback, low_rank, rescale, search
from bitmill.kernels.recurrent import convolution, scan
from bitmill.kernels.rowwise import elementwise, embedding, grouped, halves, norm, position_embedding
from bitmill.kernels.sampling import draw
from bitmill.onnx.regions import run
from bitmill.quant.coding import CODINGS
from bitmill.runtime import plan, rowwise, workers
from bitmill.simd import host, jit, targets
from bitmill.simd.jit import compiler, loader, selfcheck
from bitmill.simd.target import Target
from bitmill.simd.targets import amx, avx512, portable
from bitmill.simd.tuning import table
from bitmill.simd.types import I64

SYSTEMS = {
    "x86_64": ["x86_64-unknown-linux-gnu", "x86_64-apple-darwin", "x86_64-pc-windows-msvc"],
    "aarch64": ["aarch64-unknown-linux-gnu", "arm64-apple-darwin", "aarch64-pc-windows-msvc"],
}
# The instructions of `dot` and of `lut`.
INTENDED = {
    "avx2": (r"vpmaddubsw.*ymm", r"vpshufb.*ymm"),
    "avxvnni": (r"\{vex\}\s+vpdpbusd.*ymm", r"vpshufb.*ymm"),
    "avx512": (r"vpdpbusd.*zmm", r"vpshufb.*zmm"),
    "avx512 with VBMI": (r"vpdpbusd.*zmm", r"vpermb.*zmm"),
    "avx512 without VNNI": (r"vpmaddubsw.*zmm", r"vpshufb.*zmm"),
    "neon": (r"smlal", r"tbl"),
    "dotprod": (r"sdot", r"tbl"),
    "i8mm": (r"usmmla|usdot", r"tbl"),
}


def described(name, system=0):
    ((architecture, describe),) = ((a, t[name.split()[0]]) for a, t in targets.TARGETS.items() if name.split()[0] in t)
    features = {"without": (), "with": ("avx512vnni", "avx512vbmi", "gfni")}.get(
        [*name.split(), ""][1], ("avx512vnni",)
    )
    target = describe(SYSTEMS[architecture][system], frozenset(features))
    return dataclasses.replace(target, tuning=table.BY_TARGET[target.full_name])


def layout(kernel, bits, block):
    return Layout.of(random_weights(np.random.default_rng(0), (2, 256), bits, block)[0], kernel)


def assembly(target, kernel, *settings):
    return compiler.to_assembly(jit.generate(target, kernel, *settings), target)


def test_one_digest_on_every_target_and_at_every_width(monkeypatch):
    runnable = [target for target in targets.available().values() if target.has_fma]
    plain = targets.available()["portable"]
    if not plain.has_fma:
        pytest.skip("this CPU has no fused multiply-add")
    lacking = [described(name) for name in ("avxvnni", "avx512", "dotprod") if name not in targets.available()]
    borrowed = [selfcheck.with_portable_primitives(target, plain.triple, plain.features) for target in lacking]
    if "avx512" in targets.available():  # As Skylake and Cascade Lake run it.
        older = (described(name) for name in ("avx512 without VNNI", "avx512"))
        runnable += [dataclasses.replace(t, triple=plain.triple) for t in older if host.features() >= {*t.features}]
    digests = set()
    for target in runnable + borrowed:
        monkeypatch.setattr(targets, "current", lambda target=target: target)
        digests.add(digest())
    assert len(digests) == 1


@pytest.mark.parametrize("name", INTENDED)
@pytest.mark.parametrize(("kernel", "bits", "block"), [("dot", 4, 32), ("lut", 2, 64), ("float", 4, 32)])
def test_inner_loops_use_the_intended_instructions_and_do_not_spill(name, kernel, bits, block):
    intended = {"dot": INTENDED[name][0], "lut": INTENDED[name][1], "float": r"vfmadd...ps|fmla"}[kernel]
    blocks = re.split(r"\n\S+:", assembly(described(name), KERNELS[kernel].multiply, layout(kernel, bits, block)))
    inner = [block for block in blocks if len(re.findall(intended, block)) >= 8]
    assert len(inner) >= 4
    for block in inner:
        assert not re.findall(r"%[xyz]mm\d+, -?\d*\(%rsp\)|st[rp]\s+q\d+.*\[sp", block)


@pytest.mark.parametrize(("bits", "products_per_widening"), [(4, 16), (6, 8), (8, 2)])
def test_short_sums_widen_seldom_and_do_not_spill(bits, products_per_widening):
    target = dataclasses.replace(described("avx2"), tuning=table.tuning_for("znver3", "avx2"))
    own = layout(SHORT_DOT, bits, 32)
    blocks = re.split(r"\n\S+:", assembly(target, module_of(own).multiply, own))
    of_panels = (block for block in blocks if "prefetch" not in block)
    tallest = max(of_panels, key=lambda block: block.count("vpmaddubsw"))
    assert tallest.count("vpmaddubsw") == products_per_widening * tallest.count("vpmaddwd") >= 48
    assert not re.findall(r"%ymm\d+, -?\d*\(%rsp\)", tallest)


def test_winograd_saves_three_multiplies_in_eight_and_does_not_spill():
    target = dataclasses.replace(described("avx512 with VBMI"), tuning=table.tuning_for("znver5", "avx512"))
    blocks = re.split(r"\n\S+:", assembly(target, KERNELS["dot"].multiply, layout(WINOGRAD_DOT, 4, 32)))
    tallest = max(blocks, key=lambda block: block.count("vpaddb"))
    assert (tallest.count("vpdpbusd"), tallest.count("vpaddb")) == (12 * 5, 12 * 6)
    assert not re.findall(r"%zmm\d+, -?\d*\(%rsp\)", tallest)


def test_amx_is_configured_used_and_released():
    target = avx512.describe(SYSTEMS["x86_64"][0], frozenset({"avx512vnni", *amx.FEATURES}))
    text = assembly(
        dataclasses.replace(target, tuning=table.BY_TARGET["avx512"]), matrix_unit.multiply, layout("dot", 4, 32)
    )
    assert [text.count(name) for name in ("ldtilecfg", "tdpbsud", "tilerelease")] == [1, 4, 1]


@pytest.mark.parametrize(
    ("name", "intended"), [("avx2", "vpmaddwd"), ("avxvnni", "vpdpwssd"), ("avx512", "vpdpwssd"), ("neon", "smlal")]
)
def test_attention_multiplies_with_the_intended_instruction(name, intended):
    text = assembly(described(name), attention.attend, pages.PageLayout(64, 64, 16), None)
    multiplies = re.findall(r"\b(vpmaddwd|vpdpwssd|vpmulld|smlal|mla)2?\b", text)
    assert multiplies.count(intended) > 0.95 * len(multiplies) > 100


@pytest.mark.parametrize("name", ["avx2", "avx512", "i8mm", "portable"])
@pytest.mark.parametrize("system", range(3))
def test_no_system_needs_outside_symbols(name, system):
    target = (
        portable.describe(SYSTEMS["x86_64"][system], frozenset()) if name == "portable" else described(name, system)
    )
    trellis = Layout.of(random_trellis(np.random.default_rng(0), (2, 64), 1.5), "lut")
    kernels = [
        *((trellis_tables.pack_x, trellis), (trellis_panels.multiply, trellis), (beam.search_groups, 32)),
        *((module.pack_x, layout(kernel, 2, 32)) for kernel, module in KERNELS.items()),
        *((module.multiply, layout(kernel, 2, 32)) for kernel, module in KERNELS.items()),
        *(
            (packer.pack_codes, tuple(lines(layout(SHORT_DOT, 6, 32))), 6, False),
            (search.search, CODINGS[4], False, True),
        ),
        *((low_rank.find_gains,), (low_rank.feed_errors, CODINGS[4]), (rescale.rescale,)),
        *((mixture.mix, "swiglu", True), (routing.route, "softmax", False, True, True, False)),
        *((function,) for function in (linear.project, plan.run_program, workers.work, workers.parallel_for)),
        *((function,) for function in (feedback.round_blocks, halves.from_bfloat16)),
        *(
            (rope.rotate, True),
            (dense.attend, 80, 16, True),
            (dense.append, 80, 16),
            (rope_tables.look_up,),
            (run.compute,),
        ),
        *((attention.attend, pages.PageLayout(80, 64, 16), "mask"), (rowwise.run_prologue,)),
        *((function, pages.PageLayout(80, 64, 16)) for function in (pages.append_keys, pages.append_values)),
        *(
            (scan.scan, 32, True, True),
            (convolution.convolve, 4, 1, "silu", True),
            (index.select, 4, 4),
            (position_embedding.mark, "type"),
        ),
        *((function,) for function in (grouped.weigh, grouped.dot, norm.layer_norm, heads.project_heads)),
        *((grouped.copy, True), (norm.gaussian_top_k,)),
        (elementwise.apply, "exact_gelu"),
        *((encode.encode, CODINGS[3]), (packer.pack_parameters, 8, 4)),
        *((function,) for function in (norm.rms_norm, elementwise.add, elementwise.clip)),
        *((elementwise.glu, "gelu"), (halves.convert, True), (embedding.embed, layout("dot", 6, 32), 64)),
        *((hadamard.pack_x, 64, 64, 96), (draw.sample,), (draw.total_odds,), (shortlist.project_some,)),
    ]
    for kernel in kernels:
        if "darwin" in target.triple:
            text = assembly(target, *kernel)
            assert set(re.findall(r"\b_\w+", text)) <= {*re.findall(r"\n(_\w+):", text), *MACH_O_SECTIONS}
        else:
            code = compiler.to_object(jit.generate(target, *kernel), target)
            assert code.startswith(b"\x7fELF")  # On Windows too, where MCJIT cannot load COFF.
            assert loader.outside_symbols(code) == []


MACH_O_SECTIONS = ("__TEXT", "__text", "__const", "__literal4", "__literal8", "__literal16")


def test_the_stack_probes_of_windows_change_no_result(monkeypatch):
    class Probing(Target):
        grows_stack_page_by_page = True

    layer, x = bitmill.Linear(np.eye(64)), np.arange(640.0).reshape(10, 64)
    probing = Probing(**vars(targets.available()["portable"]))
    assert "call void @touch" in jit.generate(probing, KERNELS["float"].multiply, layer.packed.layout)
    windows = assembly(described("avx2", 2), KERNELS["float"].multiply, layer.packed.layout)
    assert 2048 <= int(re.search(r"touch:\s+subq\s+\$(\d+)", windows)[1]) < 4096
    monkeypatch.setattr(targets, "current", lambda: probing)
    assert (bitmill.Linear(np.eye(64))(x) == x).all()


def test_an_outside_symbol_is_an_error_and_not_a_crash():
    def kernel(b):
        b.finish(b.intrinsic("nowhere_to_be_found", I64))

    if "darwin" in host.triple():
        pytest.skip("only ELF objects are inspected")
    with pytest.raises(RuntimeError, match="needs nowhere_to_be_found"):
        jit.native(kernel)


def test_a_target_that_the_cpu_lacks_is_refused(monkeypatch):
    for name in {name for each in targets.TARGETS.values() for name in each} - set(targets.available()):
        monkeypatch.setenv("BITMILL_TARGET", name)
        with pytest.raises(ValueError, match="this CPU lacks"):
            bitmill.Linear(np.eye(2))


@pytest.mark.parametrize(
    ("architecture", "features", "best"),
    [
        ("x86_64", "sse2", "portable"),
        ("x86_64", "avx2 f16c", "portable"),
        ("x86_64", "avx2 fma f16c avx512f", "avx2"),
        ("x86_64", "avx2 fma f16c avxvnni", "avxvnni"),
        ("x86_64", "avx2 fma f16c avxvnni avx512f avx512bw avx512dq avx512vl avx512vnni", "avx512"),
        ("aarch64", "neon", "neon"),
        ("aarch64", "neon dotprod", "dotprod"),
        ("aarch64", "neon dotprod i8mm", "i8mm"),
        ("riscv64", "", "portable"),
    ],
)
def test_the_fastest_target_is_chosen(monkeypatch, architecture, features, best):
    monkeypatch.setattr(host, "architecture", lambda: architecture)
    monkeypatch.setattr(host, "features", lambda: frozenset(features.split()))
    assert next(iter(targets.available.__wrapped__())) == best


def test_a_sound_target_passes_its_own_check(target, monkeypatch):
    checking = dataclasses.replace(target, checks_itself=True)
    monkeypatch.setattr(targets, "current", lambda: checking)
    assert (bitmill.Linear(np.eye(2))(np.array([3.0, 4])) == [3, 4]).all()
    assert checking in jit._checked


def test_a_faulty_primitive_is_caught_before_it_is_used(monkeypatch):
    class Faulty(Target):
        def dot4(self, largest, start=None):
            return super().dot4(min(largest, 3), start)

    plain = targets.available()["portable"]
    faulty = Faulty(**vars(plain) | {"checks_itself": True})
    monkeypatch.setattr(targets, "current", lambda: faulty)
    with pytest.raises(RuntimeError, match=r"dot4 at 4 bits.*BITMILL_TARGET=portable"):
        bitmill.Linear(np.eye(2))
