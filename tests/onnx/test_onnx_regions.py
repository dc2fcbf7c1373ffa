"""The operators around the matrices, beside stock ONNX Runtime's."""

import itertools
import logging

import numpy as np
import onnxruntime
import ort_oracle
import pytest
from onnx_nets import VERSION, Net, attend, attention_net, empty
from ort_oracle import nbits_case, qmoe_case
from ort_sessions import hooked, session
from support import error, gaussian, same_bits

import bitmill
from bitmill.onnx import placement, provider

pytestmark = pytest.mark.skipif(VERSION < 24, reason="takes no plugin providers")


@pytest.fixture
def net():
    return Net(x=gaussian(np.random.default_rng(1), 2, 5, 64))


def activations(net, gate):
    yield net("Mul", gate, net("Sigmoid", gate))
    yield from (net(name, gate) for name in ("Sigmoid", "Tanh", "Relu", "Gelu", "FastGelu", "QuickGelu"))
    yield from (net("Gelu", gate, approximate="tanh"), net("QuickGelu", gate, alpha=1.0), gate)
    yield from (net(name, gate, net.floats(40)) for name in ("FastGelu", "BiasGelu", "Add"))
    yield from (net("Mul", np.float32(0.3), gate), net("Clip", gate, np.float32(-1), np.float32(1)))


def test_gated_activations(net):
    gate, up = (net.project("x", 64, 40) for _ in range(2))
    activated = list(activations(net, gate))
    net.check(*activated, *(net("Mul", *pair) for each in activated for pair in ((each, up), (up, each))))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("gives_sum", [False, True])
def test_rms_norms(net, bias, gives_sum):
    change = net.project(net("SimplifiedLayerNormalization", "x", net.floats(64), epsilon=0.1), 64, 64)
    outputs = ["y", "", "", "sum"] if gives_sum else ["y"]
    inputs = [change, "x", net.floats(64), *[net.floats(64)] * bias]
    net("SkipSimplifiedLayerNormalization", *inputs, outputs=outputs, epsilon=0.2)
    net.check(*filter(None, outputs))


def test_layer_norms_and_splits(net):
    y = net("LayerNormalization", net.project("x", 64, 64), net.floats(64), net.floats(64), epsilon=0.1)
    net("SkipLayerNormalization", net.project(y, 64, 64), y, *net.floats(3, 64), outputs=["z", "", "", "sum"])
    net("Split", "z", [16, 48], axis=-1, outputs=["first", "rest"])
    net("Split", net("Reshape", y, [0, 0, 4, 16]), axis=-1, num_outputs=2, outputs=["low", "high"])
    high = net("Reshape", net("LpNormalization", "high"), [0, 0, -1])
    net.check("sum", "first", net("Div", "rest", np.float32(3)), high)


@pytest.mark.skipif(VERSION < 32, reason="has no recurrent operators")
def test_recurrent_layers_have_the_same_bits_however_a_text_is_cut(net):
    states = {"taps": net.floats(2, 96, 3), "state": net.floats(2, 4, 8, 16)}
    net.feed |= states
    across = net("Transpose", net.project("x", 64, 96), perm=[0, 2, 1])
    weights = (net.floats(96, 1, 4), net.floats(96))
    net("CausalConvWithState", across, *weights, "taps", outputs=["mixed", "new_taps"], activation="silu")
    net("Split", net("Transpose", "mixed", perm=[0, 2, 1]), [16, 16, 64], axis=-1, outputs=["q", "k", "v"])
    k = net("Reshape", net("LpNormalization", net("Reshape", "k", [0, 0, 2, 8])), [0, 0, -1])
    gates = (net.project("x", 64, 4), net.floats(4), -abs(net.floats(4)), net.project("x", 64, 4))
    net("LinearAttentionGate", *gates, outputs=["decay", "beta"])
    settings = {"q_num_heads": 2, "kv_num_heads": 4, "update_rule": "gated_delta"}
    net("LinearAttention", "q", k, "v", "state", "decay", "beta", outputs=["read", "new_state"], **settings)
    outputs = (net("GatedRMSNorm", "read", net.floats(16), net.project("x", 64, 64)), "new_taps", "new_state")
    net.check(*outputs)
    ours = net.sessions(*outputs)[0]
    whole = ours.run(None, net.feed)[0]
    for start, stop in itertools.pairwise([0, 2, 2, 3, 5]):
        y, states["taps"], states["state"] = ours.run(None, states | {"x": net.feed["x"][:, start:stop]})
        assert same_bits(y, whole[:, start:stop])
    with pytest.raises(Exception, match="past_state"):
        ours.run(None, net.feed | {"state": net.floats(1, 4, 8, 16)})


def encoder_net(sequences, tokens, mask_shape):
    """A layer of BERT, as PyTorch writes it out."""
    net = Net(x=gaussian(np.random.default_rng(1), sequences, tokens, 64))
    net.feed["mask"] = np.where(net.floats(*mask_shape) > 1, np.finfo(np.float32).min, net.floats(*mask_shape))
    x = net("LayerNormalization", "x", net.floats(64))
    heads = net("Concat", net("Shape", "x", end=2), [-1, 24], axis=0)
    orders = ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    q, k, v = (net("Transpose", net("Reshape", net.project(x, 64, 48), heads), perm=each) for each in orders)
    odds = net("Softmax", net("Add", net("Div", net("MatMul", q, k), np.float32(5)), "mask"), axis=3)
    y = net.project(net("Reshape", net("Transpose", net("MatMul", odds, v), perm=orders[0]), [0, 0, 48]), 48, 64)
    y = net("Add", y, "x")
    erf = net("Erf", net("Div", y, np.float32(2**0.5)))
    y = net("Mul", net("Mul", y, net("Add", erf, np.float32(1))), np.float32(0.5))
    centred = net("Sub", y, net("ReduceMean", y, [-1]))
    spread = net("Sqrt", net("Add", net("ReduceMean", net("Pow", centred, np.float32(2)), [-1]), np.float32(0.1)))
    return net, net("Add", net("Mul", net("Div", centred, spread), net.floats(64)), net.floats(64))


@pytest.mark.parametrize(
    ("sequences", "tokens", "mask_shape"),
    [(3, 7, (3, 1, 1, 7)), (5, 150, (5, 1, 150, 150)), (2, 700, (2, 1, 700)), (2, 1, (1,))],
)
def test_an_encoder_that_is_written_out(sequences, tokens, mask_shape, target):
    net, y = encoder_net(sequences, tokens, mask_shape)
    net.check(y, stays=["Shape", "Concat"])
    with pytest.raises(Exception, match="mask cannot be broadcast"):
        session(net.model(y)).run(None, net.feed | {"mask": net.floats(tokens + 1)})


def test_a_pattern_stays_if_one_of_its_parts_is_read():
    net, y = encoder_net(2, 5, (5,))
    odds = next(node.output[0] for node in net.nodes if node.op_type == "Softmax")
    found, expected = (session(net.model(y, odds), each).run(None, net.feed) for each in (None, ort_oracle.options()))
    assert max(map(error, found, expected)) < 1e-5


@pytest.mark.parametrize(("into", "back"), [([0, -1, 16], [0, -1, 48]), ([0, 0, -1, 16], [0, 0, -1])])
def test_a_norm_of_each_head(net, into, back):
    heads = net("SimplifiedLayerNormalization", net("Reshape", net.project("x", 64, 48), into), net.floats(16))
    net.check(whole := net("Reshape", heads, back))
    net.check(whole, heads, stays=["Reshape", "SimplifiedLayerNormalization", "Reshape"])


def test_what_bitmill_lacks_stays(net):
    y = net.project("x", 64, 64)
    net.feed["other"] = net.floats(1, 5, 64)
    broadcast = net("Add", y, "other")
    net("SimplifiedLayerNormalization", y, net.floats(64), outputs=["normed", "inverse"])
    whole = net("SimplifiedLayerNormalization", y, net.floats(5, 64), axis=1)
    later = net("Add", net.project(net("Neg", y), 64, 64), y)
    stays = ["Add", "Add", "Neg", *["SimplifiedLayerNormalization"] * 2]
    net.check(broadcast, "normed", whole, later, net("Neg", "inverse"), stays=[*stays, "Neg"])


@pytest.mark.parametrize(
    ("bits", "zeros", "dtype"), [(4, None, np.int64), (8, "packed", np.int32), (4, "packed", np.int64)]
)
def test_an_embedding_and_its_tied_head(bits, zeros, dtype):
    net = Net(ids=np.array([[0, 49, -1], [-50, 7, 7]], dtype))
    tensors, attributes, _ = nbits_case(net.rng, 1, 50, 64, 32, bits, zeros)
    parameters = [tensors["scales"], *[tensors["zero_points"]] * bool(zeros)]
    rows = net("GatherBlockQuantized", tensors["B"].reshape(50, -1), "ids", *parameters, bits=bits, block_size=32)
    logits = net("MatMulNBits", rows, tensors["B"], *parameters, **attributes)
    net.check(rows, logits)
    assert not net.sessions(rows)[0].run(None, {"ids": np.array([50, -51], dtype)})[0].any()


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("settings", [{}, {"num_heads": 2, "rotary_embedding_dim": 16}])
@pytest.mark.parametrize("positions", [[3], [[0, 1, 2, 3, 4], [1, 1, 0, 8, 2]]])
def test_rotary_embedding(net, interleaved, settings, positions):
    net.feed["positions"] = np.array(positions)
    tables = (net.floats(9, 8), net.floats(9, 8))
    y = net("RotaryEmbedding", net.project("x", 64, 64), "positions", *tables, interleaved=interleaved, **settings)
    net.check(y)
    for wrong in ([5], [-1], [[0] * 5, [9] * 5], [0, 1]):
        with pytest.raises(Exception, match="needs a position"):
            net.sessions(y)[0].run(None, net.feed | {"positions": np.array(wrong)})


ATTENTIONS = [
    {},
    {"packed": True, "turned": 32, "scale": 0.4},
    {"turned": 16, "rotary_interleaved": 1, "softcap": 2.0},
    {"local_window_size": 7, "sinks": True},
    {"heads": (3, 3, 24), "local_window_size": 70},
    {"heads": (37, 1, 80), "packed": True, "turned": 32},
]


@pytest.mark.parametrize("settings", ATTENTIONS)
def test_attention_on_a_padded_batch_and_then_token_by_token(settings, target):
    net = attention_net(**settings)
    lengths, prompt, steps = np.array([140, 3, 66]), net.floats(3, 140, 32), net.floats(2, 3, 1, 32)
    results = []
    for made in net.sessions("y", "k", "v"):
        y, caches = attend(made, prompt, empty(net, 3), lengths, 140)
        own = [y[np.arange(140) < lengths[:, None]]]
        for count, x in enumerate(steps, 1):
            y, caches = attend(made, x, caches, lengths + count, 140 + count)
            own.append(y)
        results.append([*own, *(cache.swapaxes(1, 2)[np.arange(142) < lengths[:, None] + 2] for cache in caches)])
    assert max(map(error, *results)) < 1e-5


@pytest.mark.parametrize("settings", ATTENTIONS[1:5])
def test_attention_has_the_same_bits_however_a_text_is_cut(settings):
    net = attention_net(**settings)
    (ours, stock), x = net.sessions("y", "k", "v"), net.floats(1, 600, 32)
    whole, _ = attend(ours, x, empty(net, 1), [600], 600)
    caches = empty(net, 1)
    for start, stop in itertools.pairwise([0, 1, 2, 63, 64, 65, 70, 300, 599, 600]):
        expected, _ = attend(stock, x[:, start:stop], caches, [stop], stop)
        y, caches = attend(ours, x[:, start:stop], caches, [stop], stop)
        assert same_bits(y, whole[:, start:stop]) and error(y, expected) < 1e-5


def test_a_cache_that_is_shared_between_past_and_present():
    net = attention_net(turned=32)
    made, x = net.sessions("y", "k", "v")[0], net.floats(1, 9, 32)
    binding = made.io_binding()
    caches = [onnxruntime.OrtValue.ortvalue_from_numpy(np.full((1, 2, 99, 32), np.nan, np.float32)) for _ in range(2)]
    for start, stop in ((0, 8), (8, 9)):
        feed = {"x": x[:, start:stop].copy(), "last": np.array([stop - 1], np.int32), "total": np.array(stop, np.int32)}
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("y")
        for past, present, cache in zip(("keys", "values"), "kv", caches, strict=True):
            binding.bind_ortvalue_input(past, cache)
            binding.bind_ortvalue_output(present, cache)
        made.run_with_iobinding(binding)
    assert same_bits(binding.get_outputs()[0].numpy(), attend(made, x, empty(net, 1), [9], 9)[0][:, 8:])


@pytest.mark.parametrize(
    ("shape", "lengths", "total"),
    [
        ((1, 2, 4, 32), [0], 5),
        ((1, 2, 4, 32), [6], 6),
        ((1, 2, 4, 32), [5], 4),
        ((1, 2, 4, 32), [5, 5], 5),
        ((1, 2, 4, 32), [2**31 - 1], -1),
        ((1, 1, 4, 32), [5], 5),
        ((1, 2, 4, 16), [5], 5),
        ((2, 4, 32), [5], 5),
        ((1, 2, 800, 32), [701], 701),
    ],
)
def test_lengths_that_do_not_fit_the_cache_are_refused(shape, lengths, total):
    net = attention_net(turned=32)
    with pytest.raises(Exception, match=r"bitmill's (GroupQueryAttention|RoPE)"):
        attend(net.sessions("y", "k", "v")[0], net.floats(1, 1, 32), [net.floats(*shape)] * 2, lengths, total)


@pytest.mark.skipif(VERSION < 32, reason="has no sliding_window_cache")
@pytest.mark.parametrize("capacity", [7, 12])
def test_a_windowed_cache_has_the_bits_of_a_whole_one_and_stocks_layout(capacity):
    settings = {"turned": 32, "local_window_size": 7}
    net, whole_net = attention_net(**settings, sliding_window_cache=1), attention_net(**settings)
    (ours, stock), x = net.sessions("y", "k", "v"), net.floats(1, 90, 32)
    whole, _ = attend(whole_net.sessions("y", "k", "v")[0], x, empty(net, 1), [90], 90)
    caches = [np.zeros((1, 2, capacity, 32), np.float32)] * 2
    for start, stop in itertools.pairwise([0, 5, *range(6, 22), 25, 70, 71, 90]):
        expected, stocks = attend(stock, x[:, start:stop], caches, [stop], stop)
        y, caches = attend(ours, x[:, start:stop], caches, [stop], stop)
        assert same_bits(y, whole[:, start:stop]) and error(y, expected) < 1e-5
        assert error(caches[0][:, :, : min(stop, 7)], stocks[0][:, :, : min(stop, 7)]) < 1e-5
    with pytest.raises(Exception, match="disagree"):
        attend(ours, x[:, :1], [cache[:, :, :6] for cache in caches], [1], 1)


def test_attention_that_bitmill_lacks_stays():
    net = attention_net(smooth_softmax=1)
    ours, stock = net.sessions("y", "k", "v", stays=["GroupQueryAttention"])
    x = net.floats(1, 4, 32)
    assert error(*(attend(made, x, empty(net, 1), [4], 4)[0] for made in (ours, stock))) < 1e-5
    said = "GroupQueryAttention 'y': ONNX Runtime (bitmill does not take smooth_softmax=1)"
    assert list(map(str, bitmill.onnx.placements(ours)))[-1] == said


@pytest.mark.parametrize("normalizes", [0, 1])
@pytest.mark.parametrize("activation", ["swiglu", "silu", "relu", "gelu", "identity"])
def test_a_float_mixture(net, activation, normalizes):
    fusion = int(activation == "swiglu")
    logits = net("Reshape", net("MatMul", x := net.project("x", 64, 64), net.floats(64, 4)), [-1, 4])
    rows = 48 << fusion
    tensors = [
        net.floats(4, rows, 64) / 8,
        net.floats(4, rows),
        net.floats(4, 64, 48),
        net.floats(4, 64) if fusion else None,
    ]
    settings = {"activation_alpha": 1.7, "activation_beta": 1.0, "swiglu_limit": 2.0} if fusion else {}
    settings |= {"k": 2, "activation_type": activation, "normalize_routing_weights": normalizes}
    net.check(net("MoE", x, logits, *tensors, swiglu_fusion=fusion, **settings))


@pytest.mark.skipif(VERSION < 32, reason="has no router_weights")
@pytest.mark.parametrize(("normalizes", "is_weighted"), [(0, True), (1, False), (None, False), (None, True)])
def test_a_quantized_mixture_with_its_router(net, normalizes, is_weighted):
    inputs, attributes, _ = qmoe_case(net.rng, 1, 4, 32, sizes=(4, 64, 32), swiglu_fusion=1)
    logits = net("Flatten", net.project("x", 64, 4), axis=2)
    inputs |= {"input": "x", "router_probs": logits, "router_weights": net("Softmax", logits) if is_weighted else None}
    net.check(net("QMoE", *list(inputs.values())[:15], **attributes | {"normalize_routing_weights": normalizes}))


def test_an_unused_accuracy_level_is_said_once(net, caplog, monkeypatch):
    monkeypatch.setattr(placement._Creation, "has_given_advice", False)
    y = net.project(net.project("x", 64, 64), 64, 64)
    with caplog.at_level(logging.WARNING):
        net.sessions(y), net.sessions(y)
    assert ['kernel="auto"' in record.getMessage() for record in caplog.records] == [True]


def test_the_sessions_providers_and_kernel_are_as_they_were_given(net):
    y = net.project("x", 64, 64)
    model, providers = net.model(y).SerializeToString(), ["CPUExecutionProvider"]
    made = onnxruntime.InferenceSession(model, hooked("lut"), providers=providers)
    assert made.get_providers() == list(made.get_provider_options()) == providers
    assert (
        bitmill.onnx.placements(made)
        == bitmill.onnx.placements()
        == [placement.Placement(y, "MatMulNBits", "lut", None)]
    )
    with pytest.raises(ValueError, match="register"):
        bitmill.onnx.placements(onnxruntime.InferenceSession(model))


def test_a_failure_to_find_regions_is_not_silent(net, monkeypatch):
    model = net.model(net("Relu", net.project("x", 64, 48)))
    assert [each.operator for each in bitmill.onnx.placements(session(model)) if each.kernel] == ["MatMulNBits", "Relu"]
    monkeypatch.setattr(provider, "Partition", lambda view: 1 / 0)
    with pytest.warns(UserWarning, match="one by one.*division by zero"):
        one_by_one = session(model)
    assert [each.operator for each in bitmill.onnx.placements(one_by_one) if each.kernel] == ["MatMulNBits"]
