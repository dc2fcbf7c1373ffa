"""`bitmill.torch`, beside the same modules with dequantized floats."""

import copy
import gc
import io
import pickle
import weakref
from pathlib import Path

import manual
import peft
import pytest
import safetensors.torch
import torch
import transformers
from families import IDS, read_golden, write_case
from support import run_python
from torch import nn

import bitmill
from bitmill.torch import quantize_

STORED = Path(__file__).parents[1] / "stored"
TOKENS = torch.tensor(IDS[None, :20])


def error(found, expected):
    return float((found.double() - expected.double()).norm().detach() / expected.double().norm().detach())


def rounded(weights, bits=4):
    return torch.from_numpy(bitmill.quantize(weights.detach().float().numpy(), bits=bits).dequantize())


def net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(70, 40), nn.Tanh(), nn.Linear(40, 33, bias=False))


def with_floats(module, bits=4):
    """What a quantized copy should compute."""
    twin = copy.deepcopy(module)
    for each in twin.modules():
        is_turned = type(each).__name__ == "Conv1D" or getattr(each, "is_transposed", False)
        names = ["weight"] if type(each).__name__ in ("Linear", "Conv1D") else ["gate_up_proj", "up_proj", "down_proj"]
        for name in set(names) & each._parameters.keys():
            weights = getattr(each, name)
            setattr(each, name, nn.Parameter(rounded(weights.mT, bits).mT if is_turned else rounded(weights, bits)))
    return twin


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.float16, 2e-3), (torch.bfloat16, 2e-2)])
def test_values_and_gradients_in_each_type(dtype, bound):
    expected, x = with_floats(net().to(dtype)).float(), torch.randn(70, 2, 3).permute(2, 1, 0).to(dtype)
    results = []
    for module, given in ((quantize_(net().to(dtype), kernel="float"), x.clone()), (expected, x.float().clone())):
        y = module(given.requires_grad_())
        y.square().sum().backward()
        results.append((y, given.grad, module[0].bias.grad))
    assert results[0][0].dtype == dtype and max(map(error, *results)) < bound


def test_the_floats_are_freed_and_the_weight_can_still_be_read():
    module = net()
    floats, expected = weakref.ref(module[0].weight), rounded(module[0].weight)
    assert quantize_(module, skip=["2"]) is module and type(module[2]) is nn.Linear
    gc.collect()
    assert floats() is None and torch.equal(module[0].weight + 0, expected)
    assert module.half()[0].weight.dtype == torch.float16
    weight = module.float()[0].weight
    assert weight.T[3].tolist() == expected[:, 3].tolist() and (weight.numpy() == expected.numpy()).all()
    assert torch.equal(weight.T.reshape(-1).split(9)[2], expected.T.reshape(-1)[18:27])
    assert all(torch.equal(own.add_(1), expected + 1) for own in (copy.deepcopy(weight), weight.clone()))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "line",
    [
        "w[0] = 0",
        "w.data[:, 3] = 0",
        "w[w > 0] = 0",
        "w.data.add_(1)",
        "w.view(-1).zero_()",
        "w.T[2].mul_(2)",
        "w.split(8)[1].zero_()",
        "w.float().contiguous().detach().zero_()",
        "w.data = ones",
        "w.numpy()[0] = 0",
        "w.apply_(abs)",
        "w.requires_grad = True",
        "w.requires_grad_()",
        "torch.add(ones, ones, out=w)",
        "torch._foreach_add_([ones, w], 1)",
        "nn.init.zeros_(w)",
        "layer.weight += 1",
        "layer.weight = ones",
        "layer.weight = nn.Parameter(ones)",
        "layer.load_state_dict({'weight': ones}, strict=False)",
    ],
)
def test_every_write_to_a_weight_is_refused(line, mode):
    layer = quantize_(net())[0]
    with mode(), pytest.raises((RuntimeError, ValueError), match=r"cannot be changed|read-only"):
        exec(line, globals() | {"layer": layer, "w": layer.weight, "ones": torch.ones(40, 70)})


def saved_and_loaded(module, bits):
    torch.save(module.state_dict(), file := io.BytesIO())
    other = quantize_(net(1), bits=bits, block_size=16 if bits == "nvfp4" else 32)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return other


@pytest.mark.filterwarnings("ignore:.*ruin")
@pytest.mark.parametrize("bits", [1, 2, 4, 8, "ternary", "nvfp4"])
def test_copies_have_the_same_bits(bits):
    module, x = quantize_(net(), bits=bits, block_size=16 if bits == "nvfp4" else 32), torch.randn(5, 70)
    expected = module(x)
    copies = [copy.deepcopy(module), pickle.loads(pickle.dumps(module)), saved_and_loaded(module, bits)]
    del module
    gc.collect()
    assert all(torch.equal(each(x.requires_grad_()), expected) for each in copies)


def test_what_does_not_fit_is_refused_and_changes_nothing():
    module = net()
    module[2].weight.data[0, 0] = torch.nan
    for options, cause in [
        ({}, "module 2"),
        ({"skip": ["3"]}, "'3'"),
        ({"bits": 9}, "bits"),
        ({"skip": ["*"]}, "no float"),
    ]:
        with pytest.raises(ValueError, match=cause):
            quantize_(module, **options)
    assert type(module[0]) is nn.Linear
    with pytest.raises(RuntimeError, match="same bits"):
        saved_and_loaded(quantize_(net(), bits=8), 4)
    with pytest.raises(RuntimeError, match=r"Missing.*0\.weight_codes"):
        quantize_(net()).load_state_dict(net().state_dict())


def test_the_thread_count_changes_no_bit():
    module, x, before = quantize_(nn.Linear(512, 999)), torch.randn(60, 512), torch.get_num_threads()
    results = []
    for threads in (1, 3, before):
        torch.set_num_threads(threads)
        results.append(module(x))
    assert torch.equal(results[0], results[1]) and torch.equal(results[0][:1], module(x[:1]))


def test_compiled_forward_and_backward():
    module, x = quantize_(net()), torch.randn(5, 70, requires_grad=True)
    ys = [each(x) for each in (torch.compile(module, fullgraph=True), module)]
    assert error(*ys) < 1e-2 and error(*(torch.autograd.grad(y.sum(), x)[0] for y in ys)) < 1e-2


def tiny(case, folder):
    if case == "gpt2":
        torch.manual_seed(0)
        return transformers.GPT2LMHeadModel(
            transformers.GPT2Config(vocab_size=258, n_embd=64, n_layer=2, n_head=2)
        ).eval()
    golden = read_golden(case.removesuffix(" exact"))
    golden["config"] |= {"hidden_act": "gelu"} if case.endswith("exact") else {}
    return transformers.AutoModelForCausalLM.from_pretrained(write_case(folder, golden), dtype=torch.float32)


@pytest.mark.parametrize("case", ["gpt2", "llama-3", "granitemoe", "gpt_oss", "mixtral exact"])
def test_a_model_from_transformers(case, tmp_path):
    expected = with_floats(model := tiny(case, tmp_path))
    quantize_(model, kernel="float")
    assert not [name for name, each in model.named_parameters() if each.ndim == 3 or name.endswith("proj.weight")]
    with torch.no_grad():
        logits = model(TOKENS).logits
        other = copy.deepcopy(model)
        other.load_state_dict(model.state_dict())
        assert error(logits, expected(TOKENS).logits) < 1e-4 and torch.equal(other(TOKENS).logits, logits)
    embedded = torch.randn(1, 9, model.config.hidden_size, requires_grad=True)
    losses = (each(inputs_embeds=embedded).logits.square().sum() for each in (model, expected))
    assert error(*(torch.autograd.grad(loss, embedded)[0] for loss in losses)) < 1e-3


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("gpt2", {}),
        ("llama-3", {"bits": "nvfp4", "block_size": 16}),
        ("granitemoe", {"bits": 8, "block_size": None}),
        ("gpt_oss", {"bits": "mxfp4"}),
        ("mixtral", {"bits": 3, "skip": ["*.o_proj"]}),
    ],
)
def test_a_saved_model_opens_with_the_same_bits(case, options, tmp_path):
    model = first = quantize_(tiny(case, tmp_path / "floats").bfloat16(), **options)
    first.save_pretrained(tmp_path / "0", max_shard_size="50KB")
    for turn in range(2):
        model, info = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / str(turn), output_loading_info=True)
        model.save_pretrained(tmp_path / str(turn + 1))
        assert not any(info.values())
        assert {name: type(each) for name, each in model.named_modules()} == {
            name: type(each) for name, each in first.named_modules()
        }
    for name, buffer in first.named_buffers():  # Casting has rounded RoPE's frequencies, which are not saved.
        model.get_buffer(name).data = buffer
    with torch.no_grad():
        assert torch.equal(model(TOKENS).logits, first(TOKENS).logits)


def test_a_saved_model_opens_with_another_head_and_with_tied_biases(tmp_path):
    config = transformers.BertConfig(vocab_size=258, hidden_size=64, num_hidden_layers=1, num_attention_heads=2)
    model = transformers.BertForMaskedLM(config).eval()
    nn.init.normal_(model.cls.predictions.bias)
    quantize_(quantize_(model, bits=8, skip=["bert"]), bits=4).save_pretrained(tmp_path)
    with torch.no_grad():
        assert torch.equal(type(model).from_pretrained(tmp_path)(TOKENS).logits, model(TOKENS).logits)
        assert torch.equal(transformers.AutoModel.from_pretrained(tmp_path)(TOKENS)[0], model.bert(TOKENS)[0])


def test_a_saved_model_never_opens_with_random_layers(tmp_path):
    quantize_(tiny("mixtral", tmp_path / "floats"), skip=["*_proj", "lm_head"]).save_pretrained(tmp_path / "experts")
    quantize_(tiny("llama-3", tmp_path / "dense")).save_pretrained(tmp_path / "whole")
    quantize_((model := tiny("gpt2", tmp_path)).transformer.h[1])
    model.save_pretrained(tmp_path / "part")
    script = f"""if True:
        import transformers
        for name in ("experts", "whole"):
            try: transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r} + "/" + name)
            except RuntimeError: print(name)"""
    assert run_python(script).split() == ["experts", "whole"]
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "part")
    tensors = safetensors.torch.load_file(file := tmp_path / "whole/model.safetensors")
    del tensors["model.layers.0.mlp.up_proj.weight_zero_points"]
    safetensors.torch.save_file(tensors, file.with_name("new"))
    file.with_name("new").replace(file)
    with pytest.raises(bitmill.FormatError, match=r"lacks layers\.0\.mlp\.up_proj\.weight_zero_points"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "whole")


def test_what_earlier_releases_saved_still_opens():
    sample = safetensors.torch.load_file(STORED / "state_dict.safetensors")
    x, expected = sample.pop("x"), sample.pop("y")
    module = quantize_(net(1), kernel="float")
    module.load_state_dict(sample)
    assert error(module(x), expected) < 1e-6


def test_experts_compile_into_one_graph(tmp_path):
    model = quantize_(tiny("granitemoe", tmp_path))
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        assert torch.equal(compiled(TOKENS).logits, model(TOKENS).logits)


def test_an_adapter_trains_on_top(tmp_path):
    model = peft.get_peft_model(
        quantize_(tiny("llama-3", tmp_path)), peft.LoraConfig(target_modules=["q_proj", "up_proj"])
    )
    optimizer, losses = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 1e-2), []
    for _ in range(9):
        optimizer.zero_grad()
        losses.append(model(TOKENS, labels=TOKENS).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.7 * losses[0]


def test_pytorchs_own_transformer():
    expected = with_floats(layer := nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval())
    with torch.no_grad():
        assert error(quantize_(layer, kernel="float")(x := torch.randn(2, 5, 32)), expected(x)) < 1e-5


def test_importing_bitmill_does_not_import_pytorch():
    assert run_python("import sys, bitmill; bitmill.load, bitmill.onnx; print('torch' in sys.modules)") == "False"


def test_the_manuals_page():
    assert "Paris" in manual.run(*manual.examples("docs/pytorch.md"))["answer"]


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x,), lambda x: {"input": x}])
def test_example_inputs_lessen_the_error_on_others_like_them(wrap):
    exact = net().train()
    x = torch.randn(900, 6) @ torch.randn(6, 70) / 4 + torch.randn(900, 70) / 20
    guided = quantize_(net().train(), kernel="float", example_inputs=wrap(x[:600]))
    found, nearest = (error(each(x[600:]), exact(x[600:])) for each in (guided, quantize_(net(), kernel="float")))
    assert found < 0.8 * nearest
    assert guided.training and not guided[0]._forward_pre_hooks
    with pytest.raises(ValueError, match="block_size=32"):
        quantize_(net(), block_size=64, example_inputs=x)


def test_example_inputs_reach_a_mixture_of_experts(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(write_case(tmp_path / "model", read_golden("mixtral")))
    ids = torch.tensor(IDS[None, :100])
    exact, plain = model(ids).logits, quantize_(copy.deepcopy(model))
    guided = quantize_(model, example_inputs={"input_ids": ids})
    found, nearest = ((each(ids).logits - exact).norm(dim=-1).median() for each in (guided, plain))
    assert found < 0.85 * nearest  # Medians, since a token that changes experts is far off.
