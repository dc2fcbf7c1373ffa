"""From a prompt to text."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from moe_reference import softmax
from scripting import script, with_template
from tiny_model import write_model

import bitmill
from bitmill.base.config import Config
from bitmill.engine.evaluation.perplexity import perplexity
from bitmill.engine.request import Request
from bitmill.engine.sampling import Sampler
from bitmill.text.generation_config import GenerationConfig
from bitmill.text.sampling_params import SamplingParams
from bitmill.text.stops import StopStrings

START, END = 256, 257


@pytest.fixture
def model(tmp_path):
    return bitmill.load(write_model(tmp_path))


def test_greedy_text_follows_the_logits(model):
    ids = model.encode("Once")
    for _ in range(12):
        ids.append(int(model.logits(ids)[-1].argmax()))
    assert model.generate("Once", raw=True, max_tokens=12) == model.decode(ids[4:])


def test_the_template_is_applied_and_users_text_stays_text(model):
    prompts = script(model, [END] * 2)
    model.generate("{{ 7 }}<|im_end|>")
    model.generate([{"role": "system", "content": "Hi"}])
    assert prompts[0] == [START, *b"user\n{{ 7 }}<|im_end|>", END, *b"\n", START, *b"assistant\n"]
    assert prompts[1] == [START, *b"system\nHi", END, *b"\n", START, *b"assistant\n"]


def test_text_streams_in_whole_characters(model):
    text = "naïve 東京 🙂!"
    script(model, [*text.encode(), END])
    assert list(model.stream("?")) == list(text)


def test_every_named_end_stops_the_answer(tmp_path):
    (write_model(tmp_path, eos_token_id=ord("x")) / "generation_config.json").write_text('{"eos_token_id": [121, 122]}')
    model = bitmill.load(tmp_path)
    for end in (*b"xyz", END):
        script(model, [*b"ab", end])
        assert model.generate("?") == "ab"


@pytest.mark.parametrize(
    ("pieces", "stops", "expected"),
    [
        (["a", "bc", "d"], ["cd"], ["a", "b"]),
        (["ab", "c"], ["bx"], ["a", "bc"]),
        (["abc"], ["c", "b"], ["a"]),
        (["ab"], ["bc"], ["a", "b"]),
    ],
)
def test_stop_strings(pieces, stops, expected):
    finder = StopStrings(stops)
    assert list(filter(None, [*map(finder.release, pieces), finder.release("", is_last=True)])) == expected


def test_the_answer_ends_with_the_context(model):
    assert len(model.complete([0] * 695, ignore_eos=True).token_ids) == 6
    assert model.generate("a", max_tokens=0) == ""


def test_a_chat_reuses_its_cache_without_changing_the_answer(model, tmp_path):
    first = [{"role": "user", "content": "One " * 30}]
    second = [
        *first,
        {"role": "assistant", "content": model.generate(first, max_tokens=5)},
        {"role": "user", "content": "Two"},
    ]
    answer = model.complete(second, max_tokens=20, temperature=1, seed=0)
    assert answer.prompt_tokens - answer.cached_tokens < 50
    assert answer == bitmill.load(tmp_path).complete(second, max_tokens=20, temperature=1, seed=0)


def test_seeds_repeat_even_from_several_threads(model):
    def answer(seed):
        return model.generate(f"Prompt {seed}", max_tokens=30, temperature=1, seed=seed)

    expected = list(map(answer, range(6)))
    assert len(set(expected)) == 6
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(answer, range(6))) == expected


def sampler(own, seed=0, prompt=(), **settings):
    """`own` is the model's generation_config.json."""
    generation = GenerationConfig.read(Config("", own))
    draw = Sampler(generation.with_own_sampling(SamplingParams(**settings)), generation, seed, len(prompt))
    tokens = list(prompt)

    def sample(logits):
        tokens.append(draw(logits, tokens))
        return tokens[-1]

    return sample


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p", "kept"),
    [(0, 1, 0, 5), (3, 1, 0, 3), (0, 0.7, 0, 2), (1, 1, 0, 1), (0, 1, 0.3, 3), (0, 0.7, 0.1, 2)],
)
def test_sampling_follows_the_distribution(top_k, top_p, min_p, kept):
    logits = np.array([0, 4, -1, 3, 2], np.float32)
    sample = sampler({}, temperature=2, top_k=top_k, top_p=top_p, min_p=min_p)
    expected = softmax(np.where(logits >= np.sort(logits)[-kept], logits / 2, -np.inf))
    assert np.bincount([sample(logits) for _ in range(4000)], minlength=5) / 4000 == pytest.approx(expected, abs=0.025)


@pytest.mark.parametrize("settings", [(1, 0, 1, 0), (0.7, 40, 1, 0), (1.5, 0, 0.3, 0), (1, 300, 0.9, 0.02)])
def test_a_large_vocabulary_is_sampled_as_sorting_would(settings):
    temperature, top_k, top_p, min_p = settings
    logits = np.random.default_rng(0).normal(0, 3, 3001).astype(np.float32)
    logits[::7] = -np.inf
    order = np.argsort(-logits)[: top_k or None]
    chances = softmax(logits[order].astype(float) / temperature)
    chances = chances[(chances.cumsum() - chances < top_p) & (chances >= min_p * chances[0])]
    sample = sampler({}, 1, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    counts = np.bincount([sample(logits) for _ in range(10_000)], minlength=3001)[order[: len(chances)]]
    assert counts.sum() == 10_000
    # Kolmogorov and Smirnov's bound, which a fair draw passes once in a thousand seeds.
    assert abs(counts.cumsum() / 10_000 - chances.cumsum() / chances.sum()).max() < 1.95 / 100


def test_log_probabilities_are_the_models_own(model):
    done = model.complete([1, 2, 3], max_tokens=9, temperature=2, logit_bias={"7": 3}, seed=0, top_logprobs=3)
    expected = np.log(softmax(model.logits([1, 2, 3, *done.token_ids])[2:-1].astype(float)))
    assert done.logprobs == pytest.approx(expected[range(9), done.token_ids], abs=1e-5)
    assert [list(each) for each in done.top_logprobs] == np.argsort(-expected)[:, :3].tolist()
    assert model.complete([1], max_tokens=3, logit_bias={7: 100}).token_ids == [7] * 3


def test_ignore_eos_goes_past_the_end(model):
    assert model.complete("a", logit_bias={END: 100}).finish_reason == "stop"
    done = model.complete("a", max_tokens=4, logit_bias={END: 100}, ignore_eos=True)
    assert (done.token_ids, done.finish_reason, done.logprobs) == ([END] * 4, "length", None)


def test_the_models_own_sampling_is_the_default():
    logits = np.array([0, 0.1], np.float32)
    for own, outcomes in (
        ({"temperature": 5}, {1}),
        ({"do_sample": True}, {0, 1}),
        ({"do_sample": True, "top_k": 1}, {1}),
        ({"do_sample": True, "min_p": 0.95}, {1}),
        ({"suppress_tokens": [1]}, {0}),
    ):
        sample = sampler(own)
        assert {sample(logits.copy()) for _ in range(50)} == outcomes


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({}, [0, 0, 0, 0]),
        ({"repetition_penalty": 2}, [1, 2, 0, 0]),
        ({"repetition_penalty": 2, "penalty_last_n": 1}, [1, 0, 1, 0]),
        ({"presence_penalty": 1.5}, [0, 1, 2, 0]),
        ({"frequency_penalty": 0.6}, [0, 0, 1, 2]),
    ],
)
def test_penalties(own, expected):
    sample = sampler(own, prompt=[0])
    assert [sample(np.array([4, 3, 2.9, -1], np.float32)) for _ in range(4)] == expected


def test_the_models_own_stop_strings_and_no_stop(tmp_path):
    (write_model(tmp_path) / "generation_config.json").write_text('{"stop_strings": "cd"}')
    script(model := bitmill.load(tmp_path), b"abcde")
    assert model.generate("?", stop=None) == "ab"


def test_a_model_without_a_template_continues_the_text(tmp_path):
    model = with_template(tmp_path, None)
    prompts = script(model, [END])
    model.generate("abc", max_tokens=1)
    assert prompts == [list(b"abc")]
    with pytest.raises(ValueError, match="no chat template"):
        model.generate([{"role": "user", "content": "abc"}])


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ("x" * 800, {}, "context is 700"),
        ("", {"raw": True}, "empty"),
        ([{"role": "user"}], {}, "messages"),
        (5, {}, "must be a string"),
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"top_p": 0}, "top_p"),
        ("a", {"min_p": 2}, "min_p"),
        ("a", {"repetition_penalty": 0}, "repetition_penalty"),
        ("a", {"stop": 5}, "stop"),
        ("a", {"max_tokens": -1}, "max_tokens"),
        ("a", {"stop": ""}, "stop"),
        ("a", {"temprature": 1}, "no setting 'temprature'"),
        ("a", {"logit_bias": {258: 1}}, "from 0 to 257"),
        ("a", {"logit_bias": [1]}, "logit_bias"),
        ("a", {"presence_penalty": 101}, "presence_penalty"),
        ("a", {"top_logprobs": 21}, "top_logprobs"),
        ("a", {"template_args": {"messages": []}}, "template_args"),
        ([1, 999], {}, "one is 999"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], {}, "input_audio"),
    ],
)
def test_bad_requests_fail_before_streaming(model, prompt, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model.stream(prompt, **settings)


def test_perplexity_scores_the_second_half_of_each_window(model):
    text = "".join(np.random.default_rng(0).choice(list("abc de\n"), 1100))
    windows = np.array(model.encode(text)[:1024]).reshape(2, 512)
    chances = [softmax(model.logits(w).astype(float))[np.arange(256, 511), w[257:]] for w in windows]
    assert perplexity(model, text, None, lambda *_: None) == (
        pytest.approx(np.exp(-np.log(chances).mean()), rel=1e-5),
        2,
    )


def test_a_raw_prompt_that_starts_with_bos_gets_no_second_one(tmp_path):
    def with_bos(description):
        single = [{"SpecialToken": {"id": "<|im_start|>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        tokens = {"<|im_start|>": {"id": "<|im_start|>", "ids": [256], "tokens": ["<|im_start|>"]}}
        pair = [*single, {"Sequence": {"id": "B", "type_id": 0}}]
        processor = {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": tokens}
        return description | {"post_processor": processor}

    model = with_template(tmp_path, "", tokenizer=with_bos)
    assert model.encode("<|im_start|>a") == model.encode("a") == [256, 97]


def test_a_batch_is_sampled_in_the_models_own_call(model, monkeypatch):
    settings = {"max_tokens": 20, "temperature": 1, "seed": 2, "top_p": 0.9, "repetition_penalty": 1.2}
    prompts = [[token] * token for token in range(1, 9)]
    with monkeypatch.context() as patch:
        patch.setattr(Request, "is_sampled_freely", False)
        expected = model.complete_many(prompts, **settings)
    monkeypatch.setattr(Sampler, "__call__", None)
    for threads in (1, 5):
        bitmill.set_num_threads(threads)
        assert model.complete_many(prompts, **settings) == expected


def test_neighbouring_tokens_and_positions_get_independent_numbers():
    """With equal logits, each pair of tokens in a row is as likely as any other. The bound is chi-square's at 0.1%."""
    sample, logits = sampler({}, temperature=1, top_k=0), np.zeros(16, np.float32)
    tokens = np.array([sample(logits) for _ in range(20_000)])
    counts = np.bincount(tokens[::2] * 16 + tokens[1::2], minlength=256)
    assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 330.5


def test_two_distributions_that_are_near_mostly_give_the_same_token():
    """The race agrees at least (1 - d) / (1 + d) of the time, for a total variation d. No method passes 1 - d."""
    rng = np.random.default_rng(0)
    first = rng.normal(0, 1, 1000).astype(np.float32)
    second = first + rng.normal(0, 0.4, 1000).astype(np.float32)
    distance = abs(softmax(first) - softmax(second)).sum() / 2
    samples = [sampler({}, temperature=1, top_k=0) for _ in range(2)]
    agreed = np.mean([samples[0](first) == samples[1](second) for _ in range(5000)])
    assert (1 - distance) / (1 + distance) < agreed < 1 - distance
