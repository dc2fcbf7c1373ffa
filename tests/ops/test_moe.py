import ctypes
import itertools

import moe_reference
import numpy as np
import pytest
from support import error, gaussian, guarded, guarded_internals, random_weights, same_bits

import bitmill
from bitmill import MoE, route
from bitmill.runtime import plan
from bitmill.runtime.calls import Executor
from bitmill.runtime.pool import function_address

E, H, HIDDEN = 6, 100, 72
SHAPES = {"gate": (E, HIDDEN, H), "up": (E, HIDDEN, H), "down": (E, H, HIDDEN)}
BOUNDS = {"float": 1e-5, "auto": 0.03, "dot": 0.03, "lut": 0.03}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def random_moe(rng, bits=4, block=32, zeros="whole", names=SHAPES, biased=True):
    """The arguments of an MoE, and its matrices and biases in float64."""
    made = {name: random_weights(rng, SHAPES[name], bits, block, zeros) for name in names}
    biases = {name: gaussian(rng, *SHAPES[name][:2]) for name in names if biased}
    arguments = {name: pair[0] for name, pair in made.items()} | {f"{name}_bias": b for name, b in biases.items()}
    return arguments, {name: pair[1] for name, pair in made.items()}, biases


def random_call(rng, tokens, k=3):
    return gaussian(rng, tokens, H), *route(gaussian(rng, tokens, E), k=k)


@pytest.mark.parametrize("kernel", ["float", "auto"])
@pytest.mark.parametrize("bits", [1, 2, "ternary", 3, 4, 8])
@pytest.mark.parametrize(("block", "zeros", "biased"), [(32, "whole", True), (None, None, False)])
def test_each_width(kernel, bits, block, zeros, biased, rng):
    arguments, matrices, biases = random_moe(rng, bits, block, zeros, biased=biased)
    call = random_call(rng, 20)
    expected = moe_reference.mixture(*call, matrices, biases, "silu")
    assert error(MoE(**arguments, kernel=kernel)(*call), expected) < BOUNDS[kernel]


@pytest.mark.parametrize("activation", moe_reference.FUNCTIONS)
@pytest.mark.parametrize("names", [SHAPES, ("up", "down")])
def test_each_activation(target, activation, names, rng):
    arguments, matrices, biases = random_moe(rng, names=names)
    call = random_call(rng, 9)
    expected = moe_reference.mixture(*call, matrices, biases, activation)
    assert error(MoE(**arguments, activation=activation, kernel="float")(*call), expected) < 1e-5


@pytest.mark.parametrize("name", ["swiglu", "silu"])
@pytest.mark.parametrize("limit", [0.0, 1.5, np.inf])
def test_swiglu(target, name, limit, rng):
    arguments, matrices, biases = random_moe(rng)
    call, settings = random_call(rng, 9), {"alpha": 1.702, "beta": 1.0, "limit": limit}
    expected = moe_reference.mixture(*call, matrices, biases, "swiglu", **settings)
    assert error(MoE(**arguments, activation=name, **settings, kernel="float")(*call), expected) < 1e-5


@pytest.mark.parametrize("kernel", ["float", "auto"])
def test_experts_and_projections_of_mixed_widths(target, kernel, rng):
    encodings = itertools.cycle([(2, 128, None), (4, 32, "whole"), (3, 128, None), (8, 128, None), (2, 32, "whole")])
    made = {name: [random_weights(rng, s[1:], *next(encodings)) for _ in range(E)] for name, s in SHAPES.items()}
    bias, call = gaussian(rng, E, H), random_call(rng, 20)
    moe = MoE(**{name: [w for w, _ in pairs] for name, pairs in made.items()}, down_bias=bias, kernel=kernel)
    matrices = {name: [values for _, values in pairs] for name, pairs in made.items()}
    assert error(moe(*call), moe_reference.mixture(*call, matrices, {"down": bias}, "silu")) < BOUNDS[kernel]


@pytest.mark.parametrize("bits", ["mxfp4", "nvfp4", None])
def test_codebook_and_plain_float_experts(bits, rng):
    floats, call = {name: gaussian(rng, *shape) / 8 for name, shape in SHAPES.items()}, random_call(rng, 20)
    weights = {name: bitmill.quantize(w, bits=bits) if bits else w for name, w in floats.items()}
    matrices = {name: w.dequantize() if bits else w for name, w in weights.items()}
    assert error(MoE(**weights)(*call), moe_reference.mixture(*call, matrices, {}, "silu")) < (0.03 if bits else 1e-5)


def test_a_token_depends_on_itself_alone(target, kernel, rng):
    moe, call = MoE(**random_moe(rng)[0], kernel=kernel), random_call(rng, 700)
    expected = moe(*call)
    for threads, tokens in itertools.product((1, 2, 3, 7), (1, 2, 5, 64)):
        bitmill.set_num_threads(threads)
        chosen = rng.choice(700, tokens)
        assert same_bits(moe(*(array[chosen] for array in call)), expected[chosen])


@pytest.mark.parametrize("threads", [3, 7])
def test_odd_loads_per_expert_stay_inside_their_buffers(target, kernel, threads, rng):
    arguments, matrices, biases = random_moe(rng)
    experts = rng.permutation(np.repeat([0, 2, 5], [17, 31, 33]))[:, None]
    call = gaussian(rng, 81, H), experts, gaussian(rng, 81, 1)
    bitmill.set_num_threads(threads)
    with guarded_internals():
        found = MoE(**arguments, kernel=kernel)(*map(guarded, call))
    assert error(found, moe_reference.mixture(*call, matrices, biases, "silu")) < BOUNDS[kernel]


def test_each_bias_is_added_once(target, kernel):
    def nothing(name):
        return bitmill.quantize(np.zeros(SHAPES[name]), bits=4)

    bias = np.arange(E * H, dtype=np.float32).reshape(E, H)
    moe = MoE(gate=nothing("gate"), up=nothing("up"), down=nothing("down"), down_bias=bias, kernel=kernel)
    assert (moe(np.ones(H, np.float32), [4, 1], [0.5, 2]) == bias[4] / 2 + bias[1] * 2).all()


def test_one_token_with_one_expert_makes_work_for_every_thread(rng, monkeypatch):
    task_type, counts = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64), []

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, task_type, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
    def parallel_for(context, task, count, batches, data):
        counts.append(count)
        for index in reversed(range(count)):
            task(data, index)

    moe = MoE(up=random_weights(rng, (2, 512, 1024), 4)[0], down=random_weights(rng, (2, 1024, 512), 4)[0])
    call = gaussian(rng, 1024), [1], [1.0]
    expected, executor = moe(*call), Executor.fill(parallel_for=function_address(parallel_for), threads=2)
    monkeypatch.setattr(plan, "executor", lambda rows: executor.address)
    assert same_bits(moe(*call), expected)
    assert len(counts) == 2
    assert min(counts) >= 2


def test_scratch_does_not_grow_with_the_tokens(rng, monkeypatch):
    moe, sizes = MoE(**random_moe(rng)[0]), []
    for tokens in (1000, 20000):
        call = random_call(rng, tokens)
        monkeypatch.setattr(plan, "_spare_scratch", [])
        moe(*call)
        sizes.append(plan._spare_scratch[0][0])
    assert sizes[0] == sizes[1]


def test_no_tokens_and_all_tokens_on_one_expert(rng):
    arguments, matrices, biases = random_moe(rng)
    moe = MoE(**arguments, kernel="float")
    assert moe(*random_call(rng, 0)).shape == (0, H)
    call = gaussian(rng, 200, H), np.full((200, 2), 3, np.uint8), gaussian(rng, 200, 2)
    assert error(moe(*call), moe_reference.mixture(*call, matrices, biases, "silu")) < 1e-5


def test_poison_stays_with_its_token(kernel, rng):
    moe, x, logits = (
        MoE(**random_moe(rng)[0], activation="relu", kernel=kernel),
        gaussian(rng, 5, H),
        gaussian(rng, 5, E),
    )
    clean = moe(x, *route(logits, k=2))
    logits[1, 0], x[3, 7] = np.nan, np.inf
    y = moe(x, *route(logits, k=2))
    assert not np.isfinite(y[[1, 3]]).any()
    assert same_bits(y[::2], clean[::2])


def test_leading_shapes_and_dtypes(rng):
    moe, (x, experts, weights) = MoE(**random_moe(rng)[0]), random_call(rng, 6)
    x = x.astype(np.float16)
    expected = moe(x.astype(np.float32), experts, weights).astype(np.float16).reshape(2, 3, H)
    assert same_bits(moe(*(np.asfortranarray(a.reshape(2, 3, -1)) for a in (x, experts, weights))), expected)


@pytest.mark.parametrize(
    ("experts", "weights", "kind", "message"),
    [
        ([[0, 6]], [[1.0, 1]], ValueError, "from 0 to 5, but one is 6"),
        ([[0, -1]], [[1.0, 1]], ValueError, "one is -1"),
        ([[2**32]], [[1.0]], ValueError, "one is 4294967296"),
        ([[0.0]], [[1.0]], TypeError, "integers"),
        ([[0], [1]], [[1.0], [1]], ValueError, "for each token"),
        ([[0, 1]], [[1.0]], ValueError, "weights must have shape"),
        ([[0] * 7], [[1.0] * 7], ValueError, "only 6 experts"),
    ],
)
def test_bad_calls_are_named(experts, weights, kind, message, rng):
    with pytest.raises(kind, match=message):
        MoE(**random_moe(rng)[0])(np.ones((1, H)), experts, weights)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"down": a["up"]}, r"down must have shape \[6, 100, 72\]"),
        (lambda a: {"gate": a["gate"].take(slice(5))}, "gate must have shape"),
        (lambda a: {"up": a["up"].take(0)}, r"\[E, N, K\]"),
        (lambda a: {"up": [a["up"].take(0), a["down"].take(0)]}, "one shape"),
        (lambda a: {"up_bias": np.ones(HIDDEN)}, "up_bias must have shape"),
        (lambda a: {"gate": None}, "gate_bias needs a gate"),
        (lambda a: {"gate": None, "gate_bias": None, "activation": "swiglu"}, "needs a gate"),
        (lambda a: {"activation": "relu", "alpha": 2}, "belong to"),
        (lambda a: {"activation": "tanh"}, "activation must be"),
        (lambda a: {"limit": -1}, "negative"),
    ],
)
def test_bad_arguments_are_named(change, message, rng):
    arguments = random_moe(rng)[0]
    with pytest.raises(ValueError, match=message):
        MoE(**arguments | change(arguments))
