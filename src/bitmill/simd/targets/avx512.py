"""AVX-512 BW and VNNI: Xeons since Cascade Lake, AMD since Zen 4. Skylake Xeons get it without VNNI."""

from bitmill.simd.target import Target, Tile
from bitmill.simd.targets.avx2 import Avx2
from bitmill.simd.targets.avxvnni import Vnni

_FEATURES = ("avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512dq", "avx512vl")


def describe(triple: str, features: frozenset[str]) -> Target:
    # There are 32 registers, and two of them span a tile. More rows would need too many addresses.
    has_vnni = "avx512vnni" in features
    return (Vnni if has_vnni else Avx2)(
        "avx512",
        triple,
        features=(*_FEATURES, "avx512vnni") if has_vnni else _FEATURES,
        tuning="icelake-server",
        vector_bytes=64,
        dot_tile=Tile(rows=6, vectors=2),
        lut_rows=6,
        float_tile=Tile(rows=8, vectors=2),
        lut_widths=(1,) if has_vnni else (1, 2),
        converts_halves=True,
        checks_itself=True,
    )
