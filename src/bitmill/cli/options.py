"""Arguments that several commands share."""

from typing import Annotated, Any

import typer

import bitmill
from bitmill.base import text_input
from bitmill.base.options import options_of
from bitmill.cli import fetching, terminal
from bitmill.engine.engine import Engine
from bitmill.engine.load_options import LoadOptions
from bitmill.engine.model import Model


def _names_at_hand(incomplete: str) -> list[str]:
    from bitmill.checkpoints.store import cached_models

    names = (each.name for each in cached_models.cached_models())
    return [name for name in names if name.startswith(incomplete) and name.isprintable()]


def in_full(given: Any) -> Any:
    """Turns short names into those that `bitmill list` shows."""
    from bitmill.checkpoints.store import short_names

    return list(map(in_full, given)) if isinstance(given, list) else given and short_names.in_full(given)


def model_argument(help: str, *, as_typed: bool = False) -> Any:
    callback = None if as_typed else in_full
    return typer.Argument(help=help, show_default=False, autocompletion=_names_at_hand, callback=callback)


ModelArgument = Annotated[
    str, model_argument("A Hugging Face name or address, a folder, a GGUF file, or a name from `bitmill list`.")
]
Threads = Annotated[
    int | None, typer.Option(help="Threads to use.", show_default="all cores, and in decode as many as prove fastest")
]
_BITS = options_of(LoadOptions)["bits"]
Bits = Annotated[str | None, typer.Option(help=_BITS.help, show_default=_BITS.when_unset)]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def fetch_models(names: list[str], options: LoadOptions) -> None:
    for name in names:
        fetching.fetch(name, options.bits, will_run=True)
    if options.draft_model:
        fetching.fetch(options.draft_model, any_family=True, will_run=True)


def load_model(name: str, options: LoadOptions) -> Model:
    fetch_models([name], options)
    engine = Engine()
    with terminal.progress_callback() as progress:
        return Model(engine.load(name, options, progress), engine)


def use_threads(threads: int | None) -> int:
    if threads is not None:
        bitmill.set_num_threads(threads)
    return bitmill.get_num_threads()


def require_text(*arguments: str | None) -> None:
    """Python keeps an argument's bytes that do not decode as surrogates, which the model would never see."""
    for argument in filter(None, arguments):
        text_input.decode(argument.encode(errors="surrogateescape"), "An argument")
