"""`bitmill run`."""

import contextlib
import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from bitmill.base.config import Config
from bitmill.cli import options, prompts, terminal
from bitmill.cli.chat.conversation import Conversation, image_part, with_images
from bitmill.cli.flags import with_flags
from bitmill.engine.load_options import LoadOptions
from bitmill.engine.results import Completion
from bitmill.text.generation_config import DEFAULT_SAMPLING
from bitmill.text.sampling_params import NEUTRAL, SamplingParams

_OWN = "the model's own"
_WHEN_UNSET = dict.fromkeys(NEUTRAL, _OWN) | {name: f"{_OWN}, or {value}" for name, value in DEFAULT_SAMPLING.items()}


@with_flags("sampling", SamplingParams, when_unset=_WHEN_UNSET)
@with_flags("load_options", LoadOptions, without=["kv_gb"])
def run(
    model: options.ModelArgument,
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="PROMPT", help="It follows any piped text. With neither, chats.", show_default=False),
    ] = None,
    *,
    image: Annotated[list[Path] | None, typer.Option(help="An image to go before the prompt. Repeatable.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=0, help="The longest answer.", show_default="no limit")] = None,
    sampling: SamplingParams,
    logit_bias: Annotated[
        list[str] | None, typer.Option(help="ID=NUMBER, added to a token's logit. Repeatable.")
    ] = None,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Go on past the end of the answer.")] = False,
    stop: Annotated[list[str] | None, typer.Option(help="End the answer at this text. Repeatable.")] = None,
    json_schema: Annotated[Path | None, typer.Option(help="A file with a schema that the answer must fit.")] = None,
    regex: Annotated[str | None, typer.Option(help="A pattern that the answer must match.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    think: Annotated[bool | None, typer.Option(help="For a model that can think.", show_default=_OWN)] = None,
    template_arg: Annotated[list[str] | None, typer.Option(help="KEY=VALUE for the chat template. Repeatable.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    stdin: Annotated[
        bool | None, typer.Option(help="Whether to read standard input.", show_default="unless it is a terminal")
    ] = None,
    markdown: Annotated[bool, typer.Option(help="Format answers on a terminal.")] = True,
    history: Annotated[bool, typer.Option(help="Keep what is typed, for the arrow keys of later chats.")] = True,
    as_json: options.JsonFlag = False,
    load_options: LoadOptions,
    threads: options.Threads = None,
) -> None:
    """Answer a prompt, or chat."""
    options.use_threads(threads)
    prompt = " ".join(words) if words else None
    options.require_text(prompt, system, regex, *(stop or ()), *(template_arg or ()))
    images = list(map(image_part, image or ()))
    prompt = prompts.given_prompt(prompt, stdin)
    if prompt is None and as_json:
        raise ValueError("--json prints one answer. Give a prompt, as an argument or through a pipe.")
    arguments = _pairs("--template-arg", template_arg or [])
    params = replace(
        sampling,
        max_tokens=max_tokens,
        logit_bias=cast(dict[int, float], _pairs("--logit-bias", logit_bias or [])),
        stop=stop,
        ignore_eos=ignore_eos,
        raw=raw,
        json_schema=None if json_schema is None else Config.read(json_schema).entries,
        regex=regex,
        template_args=arguments | ({} if think is None else {"enable_thinking": think}) or None,
    )
    conversation = Conversation(model, options.load_model(model, load_options), params, system, markdown)
    is_by_default = params.temperature is None and conversation.model.loaded.processor.generation.default_sampling
    if prompt is not None and params.seed is None and is_by_default:
        # Nobody has asked for chance, so the same command prints the same text.
        conversation.params = replace(params, seed=0)
    if prompt is None:
        from bitmill.cli.chat.commands import Chat  # prompt_toolkit is slow to import.

        chat = Chat(conversation, load_options, images)
        del conversation  # So that /model frees this model.
        chat.run(keeps_history=history)
    elif as_json:
        (request,) = conversation.model.engine.run(
            conversation.model.loaded, [conversation.request(with_images(images, prompt))]
        )
        terminal.print_json(asdict(Completion.of(request)))
    else:
        conversation.show(conversation.request(with_images(images, prompt)))


def _pairs(flag: str, texts: list[str]) -> dict[str, Any]:
    """A value that is not JSON is a string."""
    pairs = {}
    for text in texts:
        key, equals, pairs[key] = text.partition("=")
        if not equals:
            raise ValueError(f"{flag} takes KEY=VALUE, not {text!r}.")
        with contextlib.suppress(ValueError):
            pairs[key] = json.loads(pairs[key])
    return pairs
