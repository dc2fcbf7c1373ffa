"""The synthetic calibration set: prose, code, other languages and chat, all written by the model from seed prompts."""

import contextlib
import copy
import math
from collections.abc import Iterator
from itertools import cycle, takewhile

import numpy as np

from bitmill.base.progress import Progress
from bitmill.calibration.data import seed_prompts
from bitmill.calibration.data.windows import CHAT, Window, window_length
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
    later_turns = _shuffled(list(_later_turns(processor, graph.context)), graph, random) if CHAT in prompts else None
    windows = []
    for kind in prompts:
        fitted, held_out = (chats, _HELD_OUT_CHATS) if kind == CHAT else (count // len(prompts.keys() - {CHAT}), 1)
        windows += [Window(kind, [], is_held_out=index >= fitted) for index in range(fitted + held_out)]
    specials = {id for id in processor.tokenizer.specials.values() if id < graph.vocabulary}

    def next_passage(window: Window) -> Request:
        ids = window.ids
        goes_on = bool(ids) and window.kind == CHAT
        ids += next((goes_on and later_turns) or prompts[window.kind])[: min(length // 2, length - len(ids))]
        params = SamplingParams(
            temperature=_CHAT_TEMPERATURE if window.kind == CHAT else 1,
            top_k=_TOP_K,
            logprobs=window.kind == CHAT,
            top_logprobs=int(window.kind == CHAT),
            seed=int(random.integers(2**63)),
            max_tokens=min(length * 5 // 16, length - len(ids)),
            logit_bias=dict.fromkeys(specials - plain.eos_ids if window.kind == CHAT else specials, _FORBIDDEN),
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
            window = windows[index]
            for position, output in enumerate(request.outputs, request.prompt_length - 1):
                if output.logprobs:
                    window.confidence[position] = math.exp(output.logprobs.top_logprobs[0][1])
            window.ids[:] = request.tokens if later_turns and window.kind == CHAT else request.tokens_with_eos
    return windows


def _seed_prompts(
    processor: TextProcessor, graph: Graph, random: np.random.Generator
) -> dict[str, Iterator[list[int]]]:
    """A kind is left out if the model cannot read it, as chat is where it has no template that works."""
    tokenizer = processor.tokenizer
    texts = {"prose": seed_prompts.PROSE, "code": seed_prompts.CODE, "other languages": seed_prompts.LANGUAGES}
    kinds = {kind: [tokenizer.encode(text, add_start=True) for text in own] for kind, own in texts.items()}
    if processor.template.source:
        kinds[CHAT] = list(_chat_prompts(processor, graph.context))
    readable = {kind: prompts for kind, own in kinds.items() if (prompts := _shuffled(own, graph, random))}
    if not readable:
        raise ValueError(f"The tokenizer gives ids that the model lacks: it has only {graph.vocabulary}.")
    return readable


def _shuffled(prompts: list[list[int]], graph: Graph, random: np.random.Generator) -> Iterator[list[int]] | None:
    """Repeats without end those that the model can read, if there are any."""
    readable = [ids for ids in prompts if ids and max(ids) < graph.vocabulary]
    return cycle([readable[i] for i in random.permutation(len(readable))]) if readable else None


def _chat_prompts(processor: TextProcessor, context: int) -> Iterator[list[int]]:
    questions: dict[str, Tools | None] = dict.fromkeys(seed_prompts.QUESTIONS)
    for question, name, description, types in seed_prompts.TOOL_REQUESTS:
        questions[question] = Tools.checked([simple_tool(name, description, **types)], "auto", parallel=True)
    for question, tools in questions.items():
        with contextlib.suppress(ValueError):
            yield processor.template.prompt([{"role": "user", "content": question}], context, tools, ANY_DAY)[0]


def _later_turns(processor: TextProcessor, context: int) -> Iterator[list[int]]:
    """What lies between one answer and the next: the common end of two chats whose first answers differ."""
    for question in seed_prompts.FOLLOWING_QUESTIONS:
        with contextlib.suppress(ValueError):
            first, second = (
                processor.template.prompt(_after(each, question), context, None, ANY_DAY)[0] for each in ("Yes", "No")
            )
            shared = takewhile(lambda pair: pair[0] == pair[1], zip(first[::-1], second[::-1], strict=False))
            yield [id for id, _ in shared][::-1]


def _after(answer: str, question: str) -> list[dict[str, str]]:
    turns = (("user", "Are you there?"), ("assistant", answer), ("user", question))
    return [{"role": role, "content": content} for role, content in turns]
