"""Where `bitmill run` gets its prompts: an argument, a pipe, or both."""

import contextlib
import os
import sys
import threading

from bitmill.cli import terminal
from bitmill.text import limits, reading

# Many programs start others with a pipe that they never write to or close.
_PATIENCE_SECONDS = 10
_MOST_BYTES = 4 * limits.MOST_CHARACTERS


def given_prompt(argument: str | None, reads_pipe: bool | None) -> str | None:
    """Piped text, and then the argument. None means a chat."""
    if reads_pipe is False or sys.stdin is None or (sys.stdin.isatty() and not reads_pipe):
        return argument
    piped = _read_pipe(None if reads_pipe or argument is None else _PATIENCE_SECONDS)
    if not piped.strip() and argument is None:
        raise ValueError("Standard input is empty. Give a prompt as an argument, or through a pipe.")
    if argument is None or not piped.strip():
        return piped if argument is None else argument
    return f"{piped.rstrip()}\n\n{argument}"


def _read_pipe(patience: float | None) -> str:
    content = bytearray()
    has_begun = threading.Event()

    def read() -> None:
        with contextlib.suppress(OSError):  # It may be closed, or open only for writing, as nohup leaves it.
            while len(content) <= _MOST_BYTES and (part := os.read(sys.stdin.fileno(), 1 << 20)):
                content.extend(part)
                has_begun.set()
        has_begun.set()

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    if not has_begun.wait(patience):
        advice = "Add --stdin to wait for it, or --no-stdin not to."
        terminal.note(f"Standard input was silent for {patience} seconds, and is left out. {advice}", "yellow")
        return ""
    reader.join()
    if len(content) > _MOST_BYTES:
        raise ValueError(f"Standard input is over {_MOST_BYTES >> 20} MB, too long for any context. Shorten it.")
    return reading.decode(bytes(content), "Standard input")
