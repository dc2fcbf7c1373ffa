"""The synthetic calibration set: prose, code, other languages and chat, all written by the model from seed prompts."""

import contextlib
import copy
from collections.abc import Iterator
from itertools import cycle

import numpy as np

from bitmill.base.progress import Progress
from bitmill.calibration.data import seed_prompts
from bitmill.calibration.data.windows import Window, window_length
from bitmill.checkpoints import recipe
from bitmill.checkpoints.checkpoint import Checkpoint
from bitmill.engine.decoder import Decoder
from bitmill.engine.engine import Engine
from bitmill.engine.load_options import LoadOptions
from bitmill.engine.loaded_model import LoadedModel
from bitmill.engine.request import Request
from bitmill.engine.request_factory import RequestFactory
from bitmill.graph.recording import Graph
from bitmill.text.generation_config import GenerationConfig
from bitmill.text.processor import TextProcessor
from bitmill.text.sampling_params import SamplingParams
from bitmill.text.templates.template_worker import ANY_DAY
from bitmill.text.tools.definitions import Tools, simple_tool

_CHAT = "chat"
_TOP_K = 100
_CHAT_TEMPERATURE = 0.7  # As people chat. Other text is sampled at 1, for variety.
_HELD_OUT_CHATS = 2
_FORBIDDEN = -1e30  # A logit bias.


def write_synthetic_set(
    source: Checkpoint, processor: TextProcessor, count: int, chats: int, seed: int, progress: Progress
) -> list[Window]:
    """Returns about `count` windows of plain text and `chats` of chat, and some more of each kind to hold out.

    A window has two passages or more, for variety. Each round writes one more passage in every unfinished window.
    """
    graph = source.graph()
    decoder = Decoder.load(graph, recipe.quantized(source, recipe.DEFAULT_BITS).tensors, "auto", progress)
    plain = copy.copy(processor)  # Without the model's own penalties and stop strings.
    plain.generation = GenerationConfig(eos_ids=processor.generation.eos_ids)
    engine = Engine()
    engine.add_model(model := LoadedModel(plain, decoder, LoadOptions(draft=None)))
    length = window_length(graph)
    random = np.random.default_rng(seed)
    prompts = _seed_prompts(processor, graph, random)
    windows = []
    for kind in prompts:
        fitted, held_out = (chats, _HELD_OUT_CHATS) if kind == _CHAT else (count // len(prompts.keys() - {_CHAT}), 1)
        windows += [Window(kind, [], is_held_out=index >= fitted) for index in range(fitted + held_out)]
    specials = {id for id in processor.tokenizer.specials.values() if id < graph.vocabulary}

    def next_passage(window: Window) -> Request:
        ids = window.ids
        ids += next(prompts[window.kind])[: min(length // 2, length - len(ids))]
        params = SamplingParams(
            temperature=_CHAT_TEMPERATURE if window.kind == _CHAT else 1,
            top_k=_TOP_K,
            seed=int(random.integers(2**63)),
            max_tokens=min(length * 3 // 8, length - len(ids)),
            logit_bias=dict.fromkeys(specials - plain.eos_ids if window.kind == _CHAT else specials, _FORBIDDEN),
        )
        return RequestFactory(model, params).request(ids)

    while requests := {index: next_passage(each) for index, each in enumerate(windows) if len(each.ids) < length}:
        written = sum(len(window.ids) for window in windows)
        engine.add_requests(model, requests.values())
        while engine.has_work:
            engine.step()
            progress(
                "Writing text", written + sum(own.answer_length for own in requests.values()), length * len(windows)
            )
        for index, request in requests.items():
            request.raise_any_error()
            windows[index].ids[:] = request.tokens_with_eos
    return windows


def _seed_prompts(
    processor: TextProcessor, graph: Graph, random: np.random.Generator
) -> dict[str, Iterator[list[int]]]:
    """A kind is left out if the model cannot read it, as chat is where it has no template that works."""
    tokenizer = processor.tokenizer
    texts = {"prose": seed_prompts.PROSE, "code": seed_prompts.CODE, "other languages": seed_prompts.LANGUAGES}
    kinds = {kind: [tokenizer.encode(text, add_start=True) for text in own] for kind, own in texts.items()}
    if processor.template.source:
        kinds[_CHAT] = list(_chat_prompts(processor, graph.context))
    readable = {kind: [ids for ids in own if ids and max(ids) < graph.vocabulary] for kind, own in kinds.items()}
    if not any(readable.values()):
        raise ValueError(f"The tokenizer gives ids that the model lacks: it has only {graph.vocabulary}.")
    return {kind: cycle([own[i] for i in random.permutation(len(own))]) for kind, own in readable.items() if own}


def _chat_prompts(processor: TextProcessor, context: int) -> Iterator[list[int]]:
    questions: dict[str, Tools | None] = dict.fromkeys(seed_prompts.QUESTIONS)
    for question, name, description, types in seed_prompts.TOOL_REQUESTS:
        questions[question] = Tools.checked([simple_tool(name, description, **types)], "auto", parallel=True)
    for question, tools in questions.items():
        with contextlib.suppress(ValueError):
            yield processor.template.prompt([{"role": "user", "content": question}], context, tools, ANY_DAY)[0]
