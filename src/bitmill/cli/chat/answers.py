"""Prints an answer as it comes, and then how fast it came."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, nullcontext
from itertools import chain, islice

from bitmill.base.progress import silently
from bitmill.cli import terminal
from bitmill.engine.model import Model
from bitmill.engine.request import PhaseTiming, Request, TokenOutput

_QUICK_TOKENS = 64  # For a shorter prompt, a bar would only flicker.


def show(model: Model, request: Request, *, is_markdown: bool) -> None:
    """A pipe gets the model's text as it is, with any thinking."""
    with ExitStack() as stack:
        with (
            terminal.progress_callback() if request.prompt_length > _QUICK_TOKENS else nullcontext(silently) as progress
        ):
            stream = stack.enter_context(closing(model.engine.stream(model.loaded, request, progress)))
            outputs = chain(list(islice(stream, 1)), stream)
        if is_markdown and sys.stdout.isatty() and terminal.console().is_interactive:
            _render(outputs)
        else:
            _print(outputs)


def _print(outputs: Iterator[TokenOutput]) -> None:
    try:
        for output in outputs:
            print(terminal.printable(output.raw), end="", flush=True)
    finally:
        print(flush=True)


def _render(outputs: Iterator[TokenOutput]) -> None:
    from bitmill.cli.chat.markdown import MarkdownStream

    console = terminal.console()
    stream = MarkdownStream(console)
    is_thinking = False
    try:
        for output in outputs:
            if output.delta.reasoning:
                console.print(terminal.printable(output.delta.reasoning), style="dim", end="", soft_wrap=True)
                is_thinking = True
            if output.delta.text:
                if is_thinking:
                    console.line(2)
                    is_thinking = False
                stream.add(terminal.printable(output.delta.text))
    finally:
        console.line(is_thinking)
        stream.finish()


def note_speed(model: Model, request: Request, max_tokens: object) -> None:
    written = request.answer_length
    is_cut = request.finish_reason == "length"
    phases = [_speed("Prompt", request.prefill_timing), _speed("Answer", request.decode_timing)]
    if request.drafted_tokens:
        phases.append(f"Draft tokens: {request.accepted_tokens} of {request.drafted_tokens} accepted.")
    if (experts := model.loaded.decoder.expert_cache) and experts.misses:
        phases.append(f"Experts found in memory: {experts.hits / (experts.hits + experts.misses):.0%}.")
    cut = [f"Cut short by {'--max-tokens' if written == max_tokens else 'the context'}."] if is_cut else []
    terminal.note(" ".join([*phases, f"{model.bits_per_weight:.2f} bits per weight.", *cut]))


def _speed(phase: str, timing: PhaseTiming) -> str:
    rate = f", {timing.per_second:.0f} a second" if timing.seconds else ""
    return f"{phase}: {terminal.counted(timing.tokens, 'token')}{rate}."
