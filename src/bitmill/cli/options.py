"""Arguments that several commands share."""

from typing import Annotated

import typer

import bitmill

Model = Annotated[str, typer.Argument(help="A Hugging Face name or a folder.", show_default=False)]
Threads = Annotated[int | None, typer.Option(help="Threads to use.", show_default="the usable cores")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def parse_bits(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def use_threads(threads: int | None) -> int:
    if threads is not None:
        bitmill.set_num_threads(threads)
    return bitmill.get_num_threads()
