"""`bitmill compare`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from bitmill.base import text_input
from bitmill.checkpoints import recipe
from bitmill.checkpoints.opening import find_checkpoint
from bitmill.cli import options, terminal
from bitmill.cli.flags import with_flags
from bitmill.engine.engine import Engine
from bitmill.engine.evaluation import comparison
from bitmill.engine.evaluation.divergence import Divergence
from bitmill.engine.load_options import LoadOptions, parse_bits
from bitmill.engine.model import Model


@with_flags("load_options", LoadOptions, without=["kv_gb", "draft", "mmproj", "max_image_tokens", "prompt_cache_gb"])
def compare(
    model: options.ModelArgument,
    against: Annotated[str, typer.Option(metavar="MODEL", help="The reference.", show_default=False)],
    against_bits: Annotated[
        str | None, typer.Option(help="The reference's width.", show_default="as stored, unquantized")
    ] = None,
    text: Annotated[
        Path | None, typer.Option(help="UTF-8 text to compare on.", show_default="the reference's own answers")
    ] = None,
    windows: Annotated[
        int | None, typer.Option(min=1, help="Of the text, take only the first so many.", show_default="all")
    ] = None,
    *,
    load_options: LoadOptions,
    threads: options.Threads = None,
    as_json: options.JsonFlag = False,
) -> None:
    """Measure how far a model's predictions are from a reference's, such as the float model that it was made from."""
    options.use_threads(threads)
    content = None if text is None else text_input.read(text)
    if windows and text is None:
        raise ValueError("--windows counts parts of a text. Give --text, or leave it out.")
    against = options.in_full(against)
    bits = parse_bits(against_bits)
    options.fetch_models([model], load_options)
    options.fetch_models([against], LoadOptions(bits=bits or recipe.UNQUANTIZED))
    if bits is None and not find_checkpoint(against).is_quantized:
        bits = recipe.UNQUANTIZED
    engine = Engine()
    with terminal.progress_callback() as progress:
        reference = Model(engine.load(against, LoadOptions(bits=bits, draft=None), progress), engine)
        own = Model(engine.load(model, load_options, progress), engine)
        found = comparison.compare(own, reference, content, windows=windows, progress=progress)
    if as_json:
        terminal.print_json(asdict(found) | {"bits_per_weight": own.bits_per_weight})
    else:
        terminal.note(f"{own.bits_per_weight:.2f} bits per weight, against {reference.bits_per_weight:.2f}.")
        print_divergence(found)


def print_divergence(found: Divergence) -> None:
    kinds = found.by_kind | ({"all": found} if len(found.by_kind) > 1 else {})
    line = "{:<16} {:>7} {:>9} {:>9} {:>9} {:>15}".format
    print(line("", "Tokens", "Mean KL", "Median", "99%", "Same top token"))
    for kind, each in kinds.items():
        figures = (f"{figure:.4f}" for figure in (each.mean, each.median, each.percentile_99))
        print(line(kind, f"{each.tokens:,}", *figures, f"{each.same_top_token:.1%}"))
