"""BERTs, as their exporters and ONNX Runtime's quantizer leave them."""

import numpy as np
import onnx
import onnxruntime
import ort_oracle
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from ort_sessions import hooked, session
from support import error

import bitmill

IDS = np.random.default_rng(0).integers(5, 90, (3, 40))
MASK = (np.arange(40) < np.array([[40], [7], [23]])).astype(np.int64)
FEED = {"input_ids": IDS, "attention_mask": MASK, "token_type_ids": np.zeros_like(IDS)}


def minilm():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def check_one_region(path, bits):
    quantizer = MatMulNBitsQuantizer(onnx.load(path), bits=bits, block_size=32)
    quantizer.process()
    ours, stock = (session(quantizer.model.model, options) for options in (hooked(), ort_oracle.options()))
    layers = [each for each in bitmill.onnx.placements(ours) if each.operator in ("MatMulNBits", "MatMul", "Softmax")]
    assert {each.region for each in layers} == {0}
    assert error(*(each.run(None, FEED)[0][MASK > 0] for each in (ours, stock))) < 1e-4


@pytest.mark.parametrize("bits", [4, 8])
def test_minilm_is_one_region(bits):
    check_one_region(minilm(), bits)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("attention", "opset"), [("eager", 14), ("sdpa", 14), ("sdpa", 20)])
def test_todays_export_is_one_region(attention, opset, tmp_path):
    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 2}
            config = transformers.BertConfig(vocab_size=90, initializer_range=0.2, **sizes)
            self.bert = transformers.AutoModel.from_config(config, attn_implementation=attention)

        def forward(self, *inputs):
            return self.bert(**dict(zip(FEED, inputs, strict=True))).last_hidden_state

    torch.manual_seed(0)
    axes = {name: {0: "batch", 1: "tokens"} for name in FEED}
    settings = {"input_names": list(FEED), "dynamic_axes": axes, "opset_version": opset, "dynamo": False}
    torch.onnx.export(Encoder().eval(), tuple(map(torch.tensor, FEED.values())), tmp_path / "bert.onnx", **settings)
    check_one_region(tmp_path / "bert.onnx", 8)


def test_minilm_from_floats(tmp_path):
    bitmill.quantize_model(minilm(), tmp_path / "model.onnx")
    ours, floats = (
        onnxruntime.InferenceSession(tmp_path / "model.onnx", hooked()),
        onnxruntime.InferenceSession(minilm()),
    )
    assert error(*(each.run(None, FEED)[0][MASK > 0] for each in (ours, floats))) < 0.05
