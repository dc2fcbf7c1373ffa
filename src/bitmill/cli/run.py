"""`bitmill run`."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated

import typer

from bitmill.cli import options, terminal
from bitmill.llm import texts
from bitmill.llm.chat import Messages
from bitmill.llm.model import Model

_OWN = "the model's own"


def run(
    model: options.Model,
    prompt: Annotated[
        str | None, typer.Argument(help="Without one, reads a pipe or chats.", show_default=False)
    ] = None,
    bits: options.Bits = None,
    max_tokens: Annotated[int, typer.Option(min=0, help="The longest answer.")] = 256,
    temperature: Annotated[
        float | None, typer.Option(min=0, help="0 takes the likeliest token.", show_default=_OWN)
    ] = None,
    top_k: Annotated[int | None, typer.Option(min=0, help="0 sets no limit.", show_default=_OWN)] = None,
    top_p: Annotated[float | None, typer.Option(min=0, max=1, show_default=_OWN)] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="End the answer at this text. Repeatable.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    kernel: options.Kernel = "auto",
    threads: options.Threads = None,
) -> None:
    """Answer a prompt, or chat."""
    options.use_threads(threads)
    if prompt is None and not sys.stdin.isatty():
        prompt = texts.decode(sys.stdin.buffer.read(), "Standard input")
        if not prompt.strip():
            raise ValueError("Standard input is empty. Give a prompt as an argument, or through a pipe.")
    loaded = options.load_model(model, bits, kernel)
    stream = partial(
        loaded.stream,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        stop=stop or (),
        raw=raw,
    )
    history = [] if system is None else [{"role": "system", "content": system}]
    keeps_history = bool(history) or (not raw and bool(loaded._template.source))
    for text in _typed_lines() if prompt is None else [prompt]:
        turn = [*history, {"role": "user", "content": text}]
        try:
            answer = _answer(loaded, stream, turn if keeps_history else text, max_tokens)
        except (KeyboardInterrupt, ValueError) as error:
            if prompt is not None:
                raise
            terminal.note(f"\n{str(error) or 'Stopped.'}", "yellow")  # The chat so far is kept.
        else:
            history = [*turn, {"role": "assistant", "content": answer}]


def _typed_lines() -> Iterator[str]:
    terminal.note("Type a message. Ctrl-D ends the chat.")
    while True:
        try:
            if line := terminal.console(stderr=True).input("> ").strip():
                yield line
        except EOFError:
            return


def _answer(
    model: Model, stream: Callable[[str | Messages], Iterator[str]], prompt: str | Messages, max_tokens: int
) -> str:
    pieces = []
    for piece in stream(prompt):
        pieces.append(piece)
        print(terminal.printable(piece), end="", flush=True)
    print(flush=True)
    timing = model._timing
    phases = {
        "Prompt": (timing.prompt_tokens, timing.prompt_seconds),
        "Answer": (timing.new_tokens, timing.new_seconds),
    }
    speeds = [
        f"{name}: {count} tokens, {count / seconds:.0f} a second."
        for name, (count, seconds) in phases.items()
        if seconds
    ]
    cut = ["Cut short by --max-tokens."] if not timing.finished and timing.new_tokens + 1 >= max_tokens else []
    terminal.note(" ".join([*speeds, f"{model.bits_per_weight:.2f} bits per weight.", *cut]))
    return "".join(pieces)
