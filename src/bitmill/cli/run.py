"""`bitmill run`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from bitmill.cli import options, prompts, terminal
from bitmill.engine.model import Model
from bitmill.engine.request import Request
from bitmill.engine.settings import Settings, encode_prompt
from bitmill.formats.settings import Settings as Json
from bitmill.text.limits import PromptTooLong

_OWN = "the model's own"


def run(
    model: options.Model,
    prompt: Annotated[
        str | None, typer.Argument(help="It follows any piped text. With neither, chats.", show_default=False)
    ] = None,
    bits: options.Bits = None,
    max_tokens: Annotated[int, typer.Option(min=0, help="The longest answer.")] = 256,
    temperature: Annotated[
        float | None, typer.Option(min=0, help="0 takes the likeliest token.", show_default=_OWN)
    ] = None,
    top_k: Annotated[int | None, typer.Option(min=0, help="0 sets no limit.", show_default=_OWN)] = None,
    top_p: Annotated[float | None, typer.Option(min=0, max=1, show_default=_OWN)] = None,
    min_p: Annotated[float | None, typer.Option(min=0, max=1, show_default=_OWN)] = None,
    repetition_penalty: Annotated[float | None, typer.Option(min=0, help="1 is none.", show_default=_OWN)] = None,
    presence_penalty: Annotated[float | None, typer.Option(help="0 is none.", show_default=_OWN)] = None,
    frequency_penalty: Annotated[float | None, typer.Option(help="0 is none.", show_default=_OWN)] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="End the answer at this text. Repeatable.")] = None,
    json_schema: Annotated[Path | None, typer.Option(help="A file with a schema that the answer must fit.")] = None,
    regex: Annotated[str | None, typer.Option(help="A pattern that the answer must match.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    stdin: Annotated[
        bool | None, typer.Option(help="Whether to wait for piped text.", show_default="10 seconds, beside a prompt")
    ] = None,
    kernel: options.Kernel = "auto",
    kv_bits: options.KvBits = 16,
    draft: options.Draft = "auto",
    threads: options.Threads = None,
) -> None:
    """Answer a prompt, or chat."""
    options.use_threads(threads)
    prompt = prompts.given_prompt(prompt, stdin)
    loaded = options.load_model(model, bits, kernel, kv_bits, draft)
    settings: Settings = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "seed": seed,
        "stop": stop,
        "raw": raw,
        "json_schema": None if json_schema is None else Json.read(json_schema).entries,
        "regex": regex,
    }
    history = [] if system is None else [{"role": "system", "content": system}]
    keeps_history = bool(history) or (not raw and bool(loaded._template.source))
    for text in prompts.typed_lines() if prompt is None else [prompt]:
        turn = [*history, {"role": "user", "content": text}]
        try:
            if prompt is None and keeps_history and not raw:
                turn = _fitting(loaded, turn, max_tokens)
            answer = _answer(loaded, loaded._request(turn if keeps_history else text, settings), max_tokens)
        except (KeyboardInterrupt, ValueError) as error:
            if prompt is not None:
                raise
            terminal.note(f"\n{str(error) or 'Stopped.'}", "yellow")  # The chat so far is kept.
        else:
            history = [*turn, {"role": "assistant", "content": answer}]


def _fitting(model: Model, chat: list[dict[str, str]], max_tokens: int) -> list[dict[str, str]]:
    """Without as many of its oldest exchanges as it takes to leave room for an answer."""
    context = model._decoder.graph.context

    def length(messages: list[dict[str, str]]) -> int:
        return len(encode_prompt(model._conventions, model._decoder.graph, messages, {})[0])

    system = [message for message in chat if message["role"] == "system"]
    for first in range(len(system), len(chat), 2):
        kept = system + chat[first:]
        try:
            room = context - length(kept)
        except PromptTooLong:
            continue
        if room >= min(max_tokens, context // 4):
            break
    else:
        length(kept)  # A message that is too long by itself is refused, and costs no history.
    if len(kept) < len(chat):
        terminal.note(f"The context is full, so the oldest {len(chat) - len(kept)} messages are dropped.", "yellow")
    return kept


def _answer(model: Model, request: Request, max_tokens: int) -> str:
    with closing(model._pieces(request)) as pieces:
        for piece in pieces:
            print(terminal.printable(piece.raw), end="", flush=True)
    print(flush=True)
    read = request.prompt_length - request.cached_tokens
    written = request.answer_length
    is_cut = request.finish_reason == "length"
    phases = [
        _speed("Prompt", read, read, request.first_token_time - request.started),
        _speed("Answer", written, written - is_cut, request.last_token_time - request.first_token_time),
    ]
    cut = [f"Cut short by {'--max-tokens' if written >= max_tokens else 'the context'}."] if is_cut else []
    terminal.note(" ".join([*phases, f"{model.bits_per_weight:.2f} bits per weight.", *cut]))
    return "".join(piece.raw for piece in request.pieces)


def _speed(phase: str, tokens: int, timed_tokens: int, seconds: float) -> str:
    return f"{phase}: {tokens} tokens" + (f", {timed_tokens / seconds:.0f} a second." if seconds else ".")
