"""`bitmill run`."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated

import typer

from bitmill.cli import options, prompts, terminal
from bitmill.engine.model import Model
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
    seed: Annotated[int | None, typer.Option(min=0, help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="End the answer at this text. Repeatable.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    stdin: Annotated[
        bool | None, typer.Option(help="Whether to wait for piped text.", show_default="10 seconds, beside a prompt")
    ] = None,
    kernel: options.Kernel = "auto",
    kv_bits: options.KvBits = 16,
    threads: options.Threads = None,
) -> None:
    """Answer a prompt, or chat."""
    options.use_threads(threads)
    prompt = prompts.given_prompt(prompt, stdin)
    loaded = options.load_model(model, bits, kernel, kv_bits)
    stream = partial(
        loaded.stream,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop,
        raw=raw,
    )
    history = [] if system is None else [{"role": "system", "content": system}]
    keeps_history = bool(history) or (not raw and bool(loaded._template.source))
    for text in prompts.typed_lines() if prompt is None else [prompt]:
        turn = [*history, {"role": "user", "content": text}]
        try:
            if prompt is None and keeps_history and not raw:
                turn = _fitting(loaded, turn, max_tokens)
            answer = _answer(loaded, stream(turn if keeps_history else text), max_tokens)
        except (KeyboardInterrupt, ValueError) as error:
            if prompt is not None:
                raise
            terminal.note(f"\n{str(error) or 'Stopped.'}", "yellow")  # The chat so far is kept.
        else:
            history = [*turn, {"role": "assistant", "content": answer}]


def _fitting(model: Model, chat: list[dict[str, str]], max_tokens: int) -> list[dict[str, str]]:
    """Without as many of its oldest exchanges as it takes to leave room for an answer."""
    context = model._decoder.graph.context
    system = [message for message in chat if message["role"] == "system"]
    for first in range(len(system), len(chat), 2):
        kept = system + chat[first:]
        try:
            room = context - len(model._encode_prompt(kept, not model._template.source))
        except PromptTooLong:
            continue
        if room >= min(max_tokens, context // 4):
            break
    else:
        model._encode_prompt(kept, False)  # A message that is too long by itself is refused, and costs no history.
    if len(kept) < len(chat):
        terminal.note(f"The context is full, so the oldest {len(chat) - len(kept)} messages are dropped.", "yellow")
    return kept


def _answer(model: Model, stream: Iterator[str], max_tokens: int) -> str:
    pieces = []
    for piece in stream:
        pieces.append(piece)
        print(terminal.printable(piece), end="", flush=True)
    print(flush=True)
    timing = model._timing
    phases = [
        _speed("Prompt", timing.prompt_tokens, timing.prompt_tokens, timing.prompt_seconds),
        _speed("Answer", timing.new_tokens, timing.steps, timing.step_seconds),
    ]
    cut = ["Cut short by --max-tokens."] if not timing.finished and timing.new_tokens >= max_tokens else []
    full = ["Cut short by the context."] if timing.filled_context and not cut else []
    terminal.note(" ".join([*phases, f"{model.bits_per_weight:.2f} bits per weight.", *cut, *full]))
    return "".join(pieces)


def _speed(phase: str, tokens: int, timed_tokens: int, seconds: float) -> str:
    return f"{phase}: {tokens} tokens" + (f", {timed_tokens / seconds:.0f} a second." if seconds else ".")
