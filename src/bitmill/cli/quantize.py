"""`bitmill quantize`."""

from pathlib import Path
from typing import Annotated

import typer

from bitmill.cli import options, terminal
from bitmill.formats.hub import locate
from bitmill.llm import recipe, stored
from bitmill.llm.config import read_config
from bitmill.llm.loading import at_width, open_checkpoint
from bitmill.llm.tokenizer import Tokenizer


def quantize(
    model: options.Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.", show_default=False)],
    bits: options.Bits = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a model that bitmill wrote there.")] = False,
    threads: options.Threads = None,
) -> None:
    """Save a float model, quantized, as a self-contained folder."""
    options.use_threads(threads)
    recipe.check_bits(width := options.parse_bits(bits))
    stored.check_destination(output, overwrite=overwrite)
    source = open_checkpoint(locate(model))
    if source.is_quantized:
        raise ValueError(f"{model} is quantized already. Run it as it is, or start from the float model.")
    read_config(source.config)  # What cannot be run is refused before the long work.
    Tokenizer(source.text.tokenizer, source.source)
    with terminal.progress_callback() as progress:
        stored.save(at_width(source, width), output, progress, overwrite=overwrite)
    terminal.note(f"Wrote {output}: {sum(file.stat().st_size for file in output.iterdir()) / 1e6:.1f} MB.")
