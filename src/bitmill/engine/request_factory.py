"""From a caller's prompt and sampling params to requests. Whatever is wrong with them is refused here."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bitmill.base import cancellation
from bitmill.base.image_input import ImageInput
from bitmill.engine.kv_cache.block_keys import ExtraKeys
from bitmill.engine.loaded_model import LoadedModel
from bitmill.engine.request import Request
from bitmill.engine.sampling import Sampler
from bitmill.engine.vision.prompt_images import PromptImages
from bitmill.graph.recording import Graph
from bitmill.text import infill, limits
from bitmill.text.grammars.answer_grammar import Form, grammar_for
from bitmill.text.grammars.constraint import Constraint
from bitmill.text.infill import InfillPrompt
from bitmill.text.output_parser import ParserOptions, output_parser_for
from bitmill.text.sampling_params import SamplingParams
from bitmill.text.templates.chat_template import GenerationPrompt
from bitmill.text.templates.image_parts import without_images
from bitmill.text.templates.messages import Messages, plain_messages
from bitmill.text.tokenizers.detokenizer import Detokenizer
from bitmill.text.tools.definitions import Tools, call_id

DEFAULT_TOKENS = 256

Prompt = str | InfillPrompt | Messages | Sequence[int] | NDArray[np.integer[Any]]


class EncodedPrompt(NamedTuple):
    ids: list[int]
    generation_prompt: GenerationPrompt | None = None  # If it went through the chat template.
    images: Sequence[ImageInput] = ()


class RequestFactory:
    """Makes requests with one caller's params, for any number of prompts. They share all that they can."""

    def __init__(self, model: LoadedModel, params: SamplingParams, *, may_open_files: bool = False) -> None:
        """With `may_open_files`, a message may give an image by its path."""
        self._may_open_files = may_open_files
        self._model = model
        self._processor = model.processor
        self._params = model.processor.generation.with_own_sampling(params)
        checked_ids(list(params.logit_bias or ()), model.graph)
        self._form = Form(tools_of(params), params.json_schema, params.regex, params.strict)
        default = DEFAULT_TOKENS if self._form.has_free_text else None
        self._max_tokens = default if params.max_tokens is ... else params.max_tokens
        self._constraints: dict[GenerationPrompt | None, Constraint] = {}

    def request(self, prompt: Prompt | EncodedPrompt, prompt_logprobs_from: int | None = None) -> Request:
        return self.requests(prompt, 1, prompt_logprobs_from)[0]

    def requests(
        self, prompt: Prompt | EncodedPrompt, n: int, prompt_logprobs_from: int | None = None
    ) -> list[Request]:
        """Returns `n` requests for one prompt. The further ones take the seeds that follow."""
        processor = self._processor
        params = self._params
        ids, generation_prompt, inputs = self.encoded(prompt)
        images = self._placed(inputs, ids)
        constraint = self._constraint(generation_prompt)
        parser_options = self._parser_options(ids, generation_prompt)
        continues = bool(not generation_prompt or generation_prompt.begun or constraint)
        fills_in = params.suffix is not None or isinstance(prompt, InfillPrompt)
        eos_ids = processor.eos_ids | infill.end_ids(processor.tokenizer) if fills_in else processor.eos_ids
        room = self._model.context - len(ids) + 1
        max_tokens = room + 1 if self._max_tokens is None else self._max_tokens

        def request(index: int) -> Request:
            cancellation.check()
            seed = None if params.seed is None else (params.seed + index) % 2**64
            return Request(
                tokens=ids.copy(),
                max_tokens=min(max_tokens, room),
                sampler=Sampler(params, processor.generation.as_asked(params), seed, len(ids)),
                eos_ids=() if params.ignore_eos and not constraint else eos_ids,
                detokenizer=Detokenizer(processor.tokenizer, continues=continues),
                parser=output_parser_for(parser_options),
                extra_keys=ExtraKeys(salt=params.cache_salt or "", images=images.spans if images else ()),
                images=images,
                constraint=constraint,
                top_logprobs=params.top_logprobs if params.logprobs or params.top_logprobs else None,
                prompt_logprobs_from=prompt_logprobs_from,
                must_be_whole=not self._form.has_free_text and max_tokens > room,
            )

        return list(map(request, range(n)))

    def encoded(self, prompt: Prompt | EncodedPrompt) -> EncodedPrompt:
        """Returns a prompt's ids. Its images are not decoded yet."""
        if isinstance(prompt, EncodedPrompt):
            return prompt._replace(ids=_checked_prompt(prompt.ids, self._model.graph))
        return _encode(self._model, prompt, self._params, self._form.tools, self._may_open_files)

    def _placed(self, images: Sequence[ImageInput], ids: list[int]) -> PromptImages | None:
        if not images or not (vision := self._model.vision):
            return None
        return vision.placed(list(images), ids, self._processor.tokenizer, self._params.cache_salt or "")

    def _constraint(self, generation_prompt: GenerationPrompt | None) -> Constraint | None:
        if self._form.is_enforced and generation_prompt not in self._constraints:
            vocabulary = self._model.graph.vocabulary
            grammar = grammar_for(self._processor, vocabulary, generation_prompt, self._form)
            begun = generation_prompt.begun if generation_prompt else ""
            self._constraints[generation_prompt] = Constraint(self._processor.token_trie(vocabulary), grammar, begun)
        return self._constraints.get(generation_prompt)

    def _parser_options(self, ids: list[int], generation_prompt: GenerationPrompt | None) -> ParserOptions:
        """No stop string may cut what a grammar enforces."""
        form = self._form
        processor = self._processor
        output_format = processor.template.output_format if generation_prompt else None
        stops = [*processor.generation.stops, *(self._params.stop or ())] if form.has_free_text else []
        markers = {*processor.tokenizer.added, *(output_format.markers if output_format else ())}
        marker_stops = [] if form.is_enforced else [stop for stop in stops if stop.strip() in markers]
        return ParserOptions(
            output_format,
            form.tools,
            call_key=call_id(ids) if form.tools else "",
            is_thinking=bool(generation_prompt and generation_prompt.is_thinking),
            stops=[stop for stop in stops if stop not in marker_stops],
            marker_stops=marker_stops,
            has_enforced_text=not form.has_free_text and not form.must_call,
            has_enforced_calls=form.is_enforced,
        )


def tools_of(params: SamplingParams) -> Tools | None:
    return Tools.checked(params.tools, params.tool_choice, params.parallel_tool_calls)


def encode_chat(
    model: LoadedModel,
    messages: Any,
    context: int,
    tools: Tools | None,
    arguments: Mapping[str, Any] | None,
    may_open_files: bool = False,
) -> EncodedPrompt:
    """Puts messages through the chat template. `context` may be more than the model's, to count a long chat."""
    messages, images = without_images(messages, may_open_files=may_open_files)
    if images and not model.vision:
        raise ValueError(f"{images[0].place} is an image, and this model cannot see.")
    texts = model.vision.texts(images, context) if images and model.vision else None
    return EncodedPrompt(*model.processor.template.prompt(messages, context, tools, arguments, texts), images)


def _encode(
    model: LoadedModel, prompt: Any, params: SamplingParams, tools: Tools | None, may_open_files: bool
) -> EncodedPrompt:
    processor = model.processor
    graph = model.graph
    template = processor.template
    arguments = params.template_args
    is_listed = isinstance(prompt, Sequence) and not isinstance(prompt, str | bytes) and len(prompt) > 0
    are_ids = isinstance(prompt, np.ndarray) or (is_listed and hasattr(prompt[0], "__index__"))
    if params.suffix is not None:
        if not isinstance(prompt, str) or tools or arguments:
            raise ValueError("With a suffix, the prompt must be a string, and there are no tools or template_args.")
        prompt = InfillPrompt(prompt, params.suffix)
    if isinstance(prompt, InfillPrompt):
        prompt = prompt.ids(processor.tokenizer, graph.context)
    elif template.source and not are_ids and not params.raw:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        chat = encode_chat(model, messages, graph.context, tools, arguments, may_open_files)
        return chat._replace(ids=_checked_prompt(chat.ids, graph))
    elif (tools or arguments) and (are_ids or isinstance(prompt, str)):
        raise ValueError("tools and template_args need a chat template, and so messages or a string that is not raw.")
    elif isinstance(prompt, str):
        processor.tokenizer.require_room(prompt, graph.context)
        prompt = processor.tokenizer.encode(prompt, add_start=True)
    elif not are_ids:
        plain_messages(without_images(prompt, may_open_files=may_open_files)[0], graph.context)
        cause = "raw=True takes" if template.source else "This model has no chat template, so it takes"
        raise ValueError(f"{cause} one string to continue, and no messages.")
    return EncodedPrompt(_checked_prompt(prompt, graph))


def _checked_prompt(ids: Any, graph: Graph) -> list[int]:
    if not len(ids):
        raise ValueError("The prompt is empty. Give the model some text to continue.")
    return checked_ids(limits.require_few_tokens(ids, graph.context), graph)


def checked_ids(ids: ArrayLike, graph: Graph) -> list[int]:
    array = np.asarray(ids)
    count = graph.vocabulary
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"ids must be a list of integers, not {array.dtype} of shape {list(array.shape)}.")
    if len(outside := array[(array < 0) | (array >= count)]):
        raise ValueError(f"Token ids must be from 0 to {count - 1} for this model, but one is {outside[0]}.")
    return list(array.tolist())
