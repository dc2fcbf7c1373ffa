"""Whole checkpoints that compressed-tensors and bitsandbytes wrote, against what those libraries make of them."""

import bitsandbytes
import compressed_tensors.quantization as ct
import numpy as np
import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from support import BOUNDS, error, gaussian
from tiny_model import llama_logits, random_tensors, write_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import bitmill

IDS = list(range(30, 70))
FP8 = {"type": "float", "num_bits": 8}
FP4 = {"type": "float", "num_bits": 4}
SCHEMES = {
    "4 bits": {"num_bits": 4, "group_size": 32},
    "3 bits, zero points": {"num_bits": 3, "group_size": 64, "symmetric": False},
    "8 bits by row": {"num_bits": 8, "strategy": "channel", "symmetric": False},
    "W8A8": {"num_bits": 8, "strategy": "channel"},
    "FP8 by tensor": FP8 | {"strategy": "tensor"},
    "FP8 by row": FP8 | {"strategy": "channel"},
    "FP8 by block": FP8 | {"strategy": "block", "block_structure": [32, 64]},
    "NVFP4": FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn},
    "MXFP4": FP4 | {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8},
}


@pytest.fixture
def source(tmp_path):
    return write_model(
        tmp_path / "model", random_tensors(width=128, hidden=192), hidden_size=128, intermediate_size=192
    )


def projections(model):
    return {f"{name}.weight": module for name, module in model.named_modules() if name.endswith("_proj")}


def check(folder, expected):
    weights = bitmill.load_weights(folder)
    expected = {name: each.detach().float().numpy() for name, each in expected.items()}
    for name, values in expected.items():
        assert error(weights[name].dequantize(), values) < 1e-6
    layer, x = bitmill.Linear(weights[name]), gaussian(np.random.default_rng(0), 30, values.shape[1])
    assert error(layer(x), x @ values.T.astype(float)) < BOUNDS[layer.kernel]
    logits = llama_logits(random_tensors(width=128, hidden=192) | expected, IDS)
    assert error(bitmill.load(folder, kernel="float").logits(IDS), logits) < 2e-3


def observe(module, arguments):
    """Sets a layer's scales from the range of its weights."""
    rows, columns = module.weight_scale.shape if module.weight_scale.ndim == 2 else (1, 1)
    blocks = module.weight.reshape(rows, len(module.weight) // rows, columns, -1)
    overall = getattr(module, "weight_global_scale", None)
    if overall is not None:
        overall.copy_(generate_gparam(module.weight.min(), module.weight.max()))
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, overall)
    module.weight_scale.copy_(scales.reshape(module.weight_scale.shape))
    if not arguments.symmetric:
        module.weight_zero_point.copy_(zeros)


@torch.no_grad()
@pytest.mark.parametrize("name", SCHEMES)
def test_compressed_tensors(name, source):
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    weights = ct.QuantizationArgs(**SCHEMES[name])
    is_weights_only = name != "W8A8" and "FP8" not in name
    inputs = None if is_weights_only else ct.QuantizationArgs(type=weights.type, strategy="tensor")
    scheme = ct.QuantizationScheme(targets=["Linear"], weights=weights, input_activations=inputs)
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    for module in projections(model).values():
        observe(module, weights)
    expected = {name: fake_quantized(module, weights) for name, module in projections(model).items()}
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(source)
    compressor.update_config(source)
    check(source, expected)


def fake_quantized(module, arguments):
    zeros = None if arguments.symmetric else module.weight_zero_point
    overall = getattr(module, "weight_global_scale", None)
    return ct.fake_quantize(module.weight, module.weight_scale, zeros, arguments, global_scale=overall)


@pytest.mark.parametrize(("kind", "nested"), [("nf4", False), ("nf4", True), ("fp4", False), ("int8", False)])
def test_bitsandbytes(kind, nested, source):
    four_bits = {"load_in_4bit": True, "bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": nested}
    config = BitsAndBytesConfig(**{"load_in_8bit": True} if kind == "int8" else four_bits)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, quantization_config=config)
    model.save_pretrained(source)

    def dequantized(weight):
        if kind == "int8":
            return bitsandbytes.functional.int8_vectorwise_dequant(weight.data, weight.SCB)
        return bitsandbytes.functional.dequantize_4bit(weight.data, weight.quant_state)

    check(source, {name: dequantized(module.weight) for name, module in projections(model).items()})
