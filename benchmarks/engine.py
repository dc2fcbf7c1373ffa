"""Many requests, the prefix cache and sampling.

python benchmarks/engine.py [--write] [--peer LLAMA_BATCHED_BENCH ...] SECTION MODEL=FILE.gguf ...
"""

import json
import subprocess
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import report

import bitmill
from bitmill.cli.bench.timing import interleave, wait_for_quiet
from bitmill.engine.model import Model
from bitmill.engine.request_factory import RequestFactory
from bitmill.engine.sampling import Sampler
from bitmill.text.generation_config import GenerationConfig
from bitmill.text.sampling_params import NEUTRAL, SamplingParams

THREADS = 2
PROMPT = 64
ANSWER = 48
ROUNDS = 3
PASSAGE = """The mill stood at the bend of the river, where the water ran fastest. Every autumn the farmers brought
their grain down from the hills in carts, and waited for days under the elms while the stones turned. The miller kept no
books. He remembered each sack, and each debt, and was never known to be wrong. When the railway came, the grain went
to the city instead, and the wheel turned for a few more years with nothing to grind. His daughter sold the stones to a
builder, who set them into the floor of the new station, where travellers still wipe their boots on them."""

rng = np.random.default_rng(0)


def fresh(model, **options):
    """With an empty prefix cache."""
    return Model(replace(model.loaded, options=replace(model.loaded.options, **options)))


def request_for(model, prompt, settings):
    return RequestFactory(model.loaded, SamplingParams(**settings)).request(prompt)


def decode_speed(model, prompts, **settings):
    """Tokens a second, from when the last request has its first token."""
    requests = [request_for(model, prompt, settings) for prompt in prompts]
    wait_for_quiet()
    for request in requests:
        model.engine.add_requests(model.loaded, [request])
    model.engine.run_until(lambda: all(request.answer_length for request in requests))
    start, before = time.perf_counter(), sum(request.answer_length for request in requests)
    model.engine.run_until(lambda: all(request.is_done for request in requests))
    return (sum(request.answer_length for request in requests) - before) / (time.perf_counter() - start)


def peer_speed(program, file, count, flags):
    sizes = ["-npp", PROMPT, "-ntg", ANSWER, "-npl", count, "-c", 256 * count, "-t", THREADS, "-tb", THREADS]
    command = [program, "-m", file, *map(str, sizes), *flags.split()]
    wait_for_quiet()
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=True, text=True)
    return float([line for line in done.stdout.splitlines() if line.startswith("|")][-1].split("|")[8])


def batches(model, file, arguments):
    """Without speculative decoding, which random prompts would flatter. Each peer gets the best of its settings."""
    for count in (8, 16):
        prompts = rng.integers(100, 30000, (count, PROMPT)).tolist()
        settings = {"max_tokens": ANSWER, "ignore_eos": True, "temperature": 1, "seed": 0}
        engines = [lambda prompts=prompts, s=settings: decode_speed(fresh(model, draft=None), prompts, **s)]
        for program, *choices in arguments.peer:
            trials = [partial(peer_speed, program, file, count, flags) for flags in choices]
            engines.append(max(trials, key=lambda trial: trial()))
        ours, *theirs = np.median([[engine() for engine in engines] for _ in range(ROUNDS)], axis=0)
        names = zip(("llama.cpp", "ik_llama.cpp"), theirs, strict=False)
        yield {"Requests": count, "Tokens/s": f"{ours:.0f}"} | {n: f"{t:.0f} ({ours / t:.2f}x)" for n, t in names}


def requests(model, file, arguments):
    """Total decode of a few requests, beside one request's step and the rate of a prompt of 256 tokens."""

    def prefill():
        prompt = rng.integers(100, 30000, 256).tolist()
        wait_for_quiet()
        start = time.perf_counter()
        fresh(model, draft=None).complete(prompt, max_tokens=1)
        return len(prompt) / (time.perf_counter() - start)

    def decode(count):
        prompts = rng.integers(100, 30000, (count, 16)).tolist()
        return decode_speed(fresh(model, draft=None), prompts, max_tokens=12, ignore_eos=True, temperature=0)

    counts = (1, 4, 8, 16)
    prompt_speed, *speeds = np.median([[prefill(), *map(decode, counts)] for _ in range(2 * ROUNDS + 1)], axis=0)
    for count, speed in zip(counts, speeds, strict=True):
        yield {
            "Requests": count,
            "Tokens/s": f"{speed:.0f}",
            "A step, over one request's": f"{count * speeds[0] / speed:.2f}x",
            "Of prefill's rate": f"{speed / prompt_speed:.0%}",
        }


def prefixes(model, file, arguments):
    def first_token_seconds(model, prompt):
        start = time.perf_counter()
        model.complete(prompt, max_tokens=1)
        return time.perf_counter() - start

    shared = rng.integers(100, 30000, 2000).tolist()
    prompts = [shared + rng.integers(100, 30000, 30).tolist() for _ in range(2)]
    first, second = np.median(
        [list(map(partial(first_token_seconds, fresh(model)), prompts)) for _ in range(ROUNDS)], 0
    )
    yield {"First, ms": f"{first * 1e3:.0f}", "Second, ms": f"{second * 1e3:.0f}", "Ratio": f"{first / second:.0f}x"}


def sampling(model, file, arguments):
    real = model.logits(model.encode(PASSAGE))[-1]
    kinds = {
        "Greedy": {},
        "top_k=50": {"temperature": 1, "top_k": 50},
        "top_p=0.9": {"temperature": 1, "top_p": 0.9},
    }
    for size in (len(real), 262144):
        logits = np.resize(real, size)
        seconds = interleave(
            {
                name: partial(Sampler(SamplingParams(**NEUTRAL | kind), GenerationConfig(), 0, 0), logits, [])
                for name, kind in kinds.items()
            },
            99,
        )
        yield {"Vocabulary": size} | {f"{name}, µs": f"{each * 1e6:.0f}" for name, each in seconds.items()}


def main():
    sections = {section.__name__: section for section in (batches, requests, prefixes, sampling)}
    parser = report.parser(__doc__)
    parser.add_argument("section", choices=sections)
    parser.add_argument("pairs", nargs="+")
    hint = "for llama.cpp, then for ik_llama.cpp: a JSON list of the program and each set of flags to try"
    parser.add_argument("--peer", action="append", type=json.loads, default=[], help=hint)
    arguments = parser.parse_args()
    bitmill.set_num_threads(THREADS)
    rows = (
        {"Model": Path(name).name.removesuffix(".gguf")} | row
        for name, _, file in (pair.partition("=") for pair in arguments.pairs)
        for row in sections[arguments.section](bitmill.load(name), file, arguments)
    )
    peer = "llama-cpp-python" if arguments.peer else "llvmlite"
    report.deliver(f"engine {arguments.section}", rows, peer, arguments.write)


if __name__ == "__main__":
    main()
