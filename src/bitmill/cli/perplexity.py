"""`bitmill perplexity`."""

from pathlib import Path
from typing import Annotated

import typer

from bitmill.base import text_input
from bitmill.cli import options, terminal
from bitmill.cli.flags import with_flags
from bitmill.engine.evaluation import perplexity as scoring
from bitmill.engine.load_options import LoadOptions


@with_flags("load_options", LoadOptions, without=["kv_gb", "draft", "mmproj", "max_image_tokens"])
def perplexity(
    model: options.ModelArgument,
    file: Annotated[Path, typer.Argument(help="UTF-8 text.", show_default=False)],
    windows: Annotated[
        int | None, typer.Option(min=1, help="Score only the first so many.", show_default="all")
    ] = None,
    *,
    load_options: LoadOptions,
    threads: options.Threads = None,
    as_json: options.JsonFlag = False,
) -> None:
    """Measure perplexity as llama.cpp does: in windows of 512 tokens, scoring the second half of each."""
    options.use_threads(threads)
    text = text_input.read(file)
    loaded = options.load_model(model, load_options)
    with terminal.progress_callback() as progress:
        value, scored = scoring.perplexity(loaded, text, windows, progress)
    if as_json:
        terminal.print_json({"perplexity": value, "windows": scored, "bits_per_weight": loaded.bits_per_weight})
    else:
        length = terminal.counted(scored, "window")
        print(f"Perplexity {value:.2f} over {length}, at {loaded.bits_per_weight:.2f} bits per weight")
