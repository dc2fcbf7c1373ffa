"""Quantized layers as each format lays them out: (tensors, config, the float64 weights that they stand for)."""

import json

import ml_dtypes
import numpy as np
from ort_oracle import pack_bits
from safetensors.numpy import save_file

N, K, GROUP = 64, 128, 32


def words(codes, bits, dtype=np.int32):
    return np.ascontiguousarray(pack_bits(codes, bits)).view(dtype)


def _affine(rng, bits, shape=(N, K)):
    per_group = (shape[0], shape[1] // GROUP)
    scales = rng.uniform(0.5, 1, per_group) / 2**bits / 4
    return rng.integers(0, 2**bits, shape), scales.astype(np.float16), rng.integers(0, 2**bits, per_group)


def gptq(rng, bits=4, version="gptq", act_order=True, shape=(N, K)):
    codes, scales, zeros = _affine(rng, bits, shape)
    g_idx = (rng.permutation(shape[1]) if act_order else np.arange(shape[1])).astype(np.int32) // GROUP
    stored_zeros = (zeros - (version == "gptq")) % 2**bits
    tensors = {
        "qweight": words(codes, bits).T,
        "qzeros": words(stored_zeros.T, bits),
        "scales": scales.T,
        "g_idx": g_idx,
    }
    config = {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "checkpoint_format": version}
    return tensors, {"quantization_config": config}, (codes - zeros[:, g_idx]) * scales[:, g_idx].astype(float)


def awq(rng):
    codes, scales, zeros = _affine(rng, 4)
    order = (np.arange(0, N, 8)[:, None] + [0, 2, 4, 6, 1, 3, 5, 7]).ravel()
    tensors = {"qweight": words(codes[order].T, 4), "qzeros": words(zeros[order].T, 4), "scales": scales.T}
    config = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}
    return (
        tensors,
        {"quantization_config": config},
        (codes - zeros.repeat(GROUP, 1)) * scales.repeat(GROUP, 1).astype(float),
    )


def mlx(rng, bits=3):
    (codes, scales, _), biases = _affine(rng, bits), rng.uniform(-0.1, 0, (N, K // GROUP)).astype(np.float16)
    config = {"group_size": 64, "bits": 4, "layer": {"group_size": GROUP, "bits": bits}}
    values = codes * scales.repeat(GROUP, 1).astype(float) + biases.repeat(GROUP, 1)
    return (
        {"weight": words(codes, bits, np.uint32), "scales": scales, "biases": biases},
        {"quantization": config},
        values,
    )


def bitnet(rng, linear_class="bitlinear"):
    codes = rng.integers(0, 3, (N, K))
    packed = pack_bits(codes.reshape(4, N // 4, K).transpose(1, 2, 0), 2)[..., 0]
    config = {"quant_method": "bitnet", "linear_class": linear_class}
    values = (codes - 1.0) * (4 if linear_class == "autobitlinear" else 1 / 4)
    return (
        {"weight": packed, "weight_scale": np.array([4], ml_dtypes.bfloat16)},
        {"quantization_config": config},
        values,
    )


def mxfp4(rng):
    codes, exponents = rng.integers(0, 16, (2, N, K), np.uint8), rng.integers(120, 130, (2, N, K // 32), np.uint8)
    values = codes.view(ml_dtypes.float4_e2m1fn).astype(float) * 2 ** (exponents.repeat(32, 2) - 127.0)
    return {"blocks": pack_bits(codes, 4).reshape(2, N, -1, 16), "scales": exponents}, {}, values


def write_layer(folder, tensors, config):
    joint = "_" if "blocks" in tensors else "."
    named = {f"layer{joint}{part}": np.ascontiguousarray(array) for part, array in tensors.items()}
    save_file(named | {"layer.bias": np.ones(N, np.float32)}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder
