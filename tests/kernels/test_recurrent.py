"""Convolutions and scans against float64, and chats that resume from snapshots."""

import numpy as np
import pytest
from families import read_golden, write_case
from support import error, gaussian, guarded_bytes, same_bits

import bitmill
from bitmill.engine.batch import Batch, ScheduledTokens
from bitmill.kernels.recurrent import convolution, scan
from bitmill.kernels.recurrent.scan import ScanHeads
from bitmill.kernels.tokens import Token
from bitmill.runtime.places import Argument
from bitmill.runtime.plan import Plan
from bitmill.simd.types import I64

LENGTH = 60
TOKENS = Argument(len(Token.fields), I64)


def run(plan, state_bytes, inputs, width, cuts):
    """In steps that end at `cuts`, on a state that starts full of NaN."""
    state = guarded_bytes(state_bytes)
    tokens = np.array([(0, position, 0, state.ctypes.data, position, 0) for position in range(LENGTH)])
    y = np.empty((LENGTH, width), np.float32)
    for first, stop in zip((0, *cuts), (*cuts, LENGTH), strict=True):
        plan(stop - first, *(array[first:] for array in (tokens, *inputs, y)))
    return y


def checked(plan, state_bytes, inputs, expected):
    whole = run(plan, state_bytes, inputs, expected.shape[1], [])
    assert error(whole, expected) < 2e-6
    bitmill.set_num_threads(3)
    assert same_bits(run(plan, state_bytes, inputs, expected.shape[1], [1, 2, 9, 40]), whole)


@pytest.mark.parametrize(("channels", "taps", "dilation"), [(600, 4, 1), (7, 1, 1), (256, 4, 3)])
def test_convolution(target, channels, taps, dilation):
    rng = np.random.default_rng(0)
    x, weights, bias = gaussian(rng, LENGTH, channels), gaussian(rng, channels, taps), gaussian(rng, channels)
    padded = np.pad(x.astype(float), [((taps - 1) * dilation, 0), (0, 0)])
    total = bias + sum(weights[:, tap] * padded[tap * dilation :][:LENGTH] for tap in range(taps))
    places = Argument(channels), Argument(channels)
    plan = Plan([convolution.step(weights, bias, dilation, "silu", 0, TOKENS, *places)], TOKENS, *places)
    checked(plan, convolution.state_bytes(channels, taps, dilation), [x], total / (1 + np.exp(-total)))


@pytest.mark.parametrize("heads", [ScanHeads(2, 6, 16, 64), ScanHeads(3, 18, 6, 5, tiled=True)])
@pytest.mark.parametrize("is_mamba", [False, True])
def test_scan(target, heads, is_mamba):
    rng = np.random.default_rng(0)
    count = heads.value_heads
    q, k = gaussian(rng, 2, LENGTH, heads.key_heads, heads.key_size)
    k /= np.linalg.norm(k, axis=2, keepdims=True)
    v = gaussian(rng, LENGTH, count, heads.value_size)
    raw_dt, beta = 4 * gaussian(rng, 2, LENGTH, count)
    A, bias, D = -np.exp(gaussian(rng, count)), gaussian(rng, count), gaussian(rng, count)

    owners = np.arange(count) % heads.key_heads if heads.tiled else np.arange(count) * heads.key_heads // count
    state = np.zeros((count, heads.key_size, heads.value_size))
    expected = np.empty(v.shape)
    for t in range(LENGTH):
        dt = np.logaddexp(0, raw_dt[t].astype(float) + bias).clip(0.01, 9)
        state *= np.exp(A * dt)[:, None, None]
        unexplained = v[t] - np.einsum("hk,hkv->hv", k[t, owners], state)
        update = dt[:, None] * v[t] if is_mamba else unexplained / (1 + np.exp(-beta[t, :, None].astype(float)))
        state += k[t, owners, :, None] * update[:, None]
        expected[t] = np.einsum("hk,hkv->hv", q[t, owners], state) + is_mamba * D[:, None] * v[t]

    arrays = {"q": q, "k": k, "v": v, "dt": raw_dt, "beta": beta, "y": v}
    places = {name: Argument(array[0].size) for name, array in arrays.items()}
    settings = {"A": A, "dt_bias": bias, "D": D if is_mamba else None, "limits": (0.01, 9), "on_host": False}
    plan = Plan([scan.step(heads, **settings, state_offset=0, tokens=TOKENS, **places)], TOKENS, *places.values())
    checked(plan, heads.state_bytes, list(arrays.values())[:-1], expected.reshape(LENGTH, -1))


@pytest.fixture(params=["qwen3_next", "lfm3", "granitemoehybrid"])
def folder(request, tmp_path):
    golden = read_golden(request.param)
    golden["config"]["max_position_embeddings"] = 700
    return write_case(tmp_path, golden)


def test_a_prompt_that_shares_a_part_resumes_from_a_snapshot(folder):
    text = "".join(np.random.default_rng(0).choice(list("etaoin"), 600))
    model = bitmill.load(folder)
    settings = {"raw": True, "max_tokens": 12, "temperature": 1.0, "seed": 0, "logprobs": True}
    # The same again, without its last few tokens, parting late, and twice parting at one early place.
    prompts = [text, text, text[:-3] + "xyz!", text[:450] + "?", text[:99] + "?" * 20, text[:99] + "!" * 20]
    for prompt, cached in zip(prompts, (0, 592, 592, 408, 0, 99), strict=True):
        done = model.complete(prompt, **settings)
        assert done == bitmill.load(folder, draft=None).complete(prompt, **settings)
        assert done.cached_tokens == cached


def test_a_state_that_a_step_left_halfway_is_not_used(folder):
    decoder = bitmill.load(folder)._decoder
    sequence = decoder.sequence()
    expected = decoder.step([ScheduledTokens(sequence, [1, 2, 3])])
    Batch(decoder.cache, [ScheduledTokens(sequence, [4])])  # As Ctrl-C would leave it.
    assert not sequence.can_rewind(3)
    with pytest.raises(ValueError, match="interrupted"):
        decoder.step([ScheduledTokens(sequence, [4])])
    sequence.rewind(0)
    assert same_bits(decoder.step([ScheduledTokens(sequence, [1, 2, 3])]), expected)
