"""Compares a model with a reference, on the reference's own answers or on a text."""

import contextlib
from collections.abc import Iterator

from bitmill.base.progress import Progress, silently
from bitmill.engine.batch import ScheduledTokens
from bitmill.engine.evaluation import perplexity, prompts
from bitmill.engine.evaluation.divergence import Divergence, Passage
from bitmill.engine.limits import MAX_LOGIT_ROWS
from bitmill.engine.model import Model
from bitmill.engine.request import Request
from bitmill.engine.request_factory import RequestFactory
from bitmill.quant.floats import Floats
from bitmill.text.sampling_params import SamplingParams
from bitmill.text.templates.template_worker import ANY_DAY

ANSWER_TOKENS = 128
TEXT = "your text"
_PROBE = "".join(prompts.PROMPTS["other languages"] + prompts.PROMPTS["code"])


def compare(
    model: Model,
    reference: Model,
    text: str | None = None,
    *,
    windows: int | None = None,
    progress: Progress = silently,
) -> Divergence:
    """Returns how far `model` is from `reference`, which must have the same vocabulary.

    Both read the reference's greedy answers to prompts of several kinds. Or they read `text`, in at most so many
    `windows` of 512 tokens, of which the second halves count.
    """
    if not (isinstance(model, Model) and isinstance(reference, Model) and isinstance(text, str | None)):
        raise TypeError("compare takes two models from bitmill.load, and perhaps a string.")
    if windows is not None and text is None:
        raise ValueError("windows counts parts of a text. Give a text, or leave it out.")
    probe = reference.loaded.processor.tokenizer.encode(_PROBE, add_start=False)
    vocabularies = [each.loaded.graph.vocabulary for each in (model, reference)]
    if max(probe) >= min(vocabularies) or model.decode(probe) != reference.decode(probe):
        raise ValueError("These two models have different vocabularies, so their predictions cannot be compared.")
    context = min(model.loaded.context, reference.loaded.context)
    passages = (
        answers_of(reference, context, progress) if text is None else _passages_of(reference, text, context, windows)
    )
    return divergence_on(passages, model, reference, progress)


def answers_of(reference: Model, context: int, progress: Progress = silently) -> list[Passage]:
    """A prompt is left out if the model cannot take it, as tools are where it has no template."""
    requests: list[tuple[str, Request]] = []
    arguments = ANY_DAY if reference.loaded.processor.template.source else None
    for kind, own in prompts.PROMPTS.items():
        tools = prompts.TOOLS if kind == prompts.WITH_TOOLS else None
        params = SamplingParams(max_tokens=ANSWER_TOKENS, temperature=0, tools=tools, template_args=arguments)
        for prompt in own:
            with contextlib.suppress(ValueError):
                requests.append((kind, RequestFactory(reference.loaded, params).request(prompt)))
    requests = [(kind, request) for kind, request in requests if request.prompt_length < context]
    engine = reference.engine
    try:
        engine.add_requests(reference.loaded, (request for _, request in requests))
        while unfinished := [request for _, request in requests if not request.is_done]:
            left = sum(ANSWER_TOKENS - request.answer_length for request in unfinished)
            progress("Answering", ANSWER_TOKENS * len(requests) - left, ANSWER_TOKENS * len(requests))
            engine.step()
    finally:
        engine.abort(*(request for _, request in requests))
    for _, request in requests:
        request.raise_any_error()
    return [Passage(kind, request.tokens_with_eos[:context], request.prompt_length) for kind, request in requests]


def divergence_on(passages: list[Passage], model: Model, reference: Model, progress: Progress = silently) -> Divergence:
    if not passages:
        raise ValueError("These models can take none of the prompts. Compare them on a text.")
    width = min(model.loaded.graph.vocabulary, reference.loaded.graph.vocabulary)  # One may be padded further.

    def both() -> Iterator[tuple[Floats, Floats]]:
        for done, passage in enumerate(passages, 1):
            for exact, other in zip(logits_of(reference, passage), logits_of(model, passage), strict=True):
                yield exact[:, :width], other[:, :width]
            progress("Comparing", done, len(passages))

    return Divergence.of(passages, both())


def _passages_of(reference: Model, text: str, context: int, windows: int | None) -> list[Passage]:
    cut = perplexity.windows_of(reference.loaded.processor.tokenizer, text, context, windows)
    return [Passage(TEXT, ids, perplexity.FIRST_SCORED) for ids in cut.tolist()]


def logits_of(model: Model, passage: Passage) -> Iterator[Floats]:
    """Yields those that are compared, in parts."""
    decoder = model.loaded.decoder
    hidden = decoder.hidden_states([ScheduledTokens(decoder.sequence(), passage.ids[:-1], passage.compared)])
    for first in range(0, len(hidden), MAX_LOGIT_ROWS):
        yield decoder.logits(hidden[first : first + MAX_LOGIT_ROWS])
