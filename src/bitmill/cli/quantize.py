"""`bitmill quantize`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import bitmill
from bitmill.cli import fetching, options, terminal
from bitmill.cli.compare import print_divergence
from bitmill.engine.load_options import parse_bits


def quantize(
    model: options.ModelArgument,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A folder, or a .gguf or .onnx file.", show_default=False)
    ],
    bits: options.Bits = None,
    bits_per_weight: Annotated[
        float | None,
        typer.Option(help="A budget, spent where it matters most.", show_default="4.5 if calibrated"),
    ] = None,
    calibration: Annotated[
        Path | None, typer.Option(help="UTF-8 text to fit the weights to.", show_default=False)
    ] = None,
    calibrate: Annotated[bool, typer.Option("--calibrate", help="Fit them to text that the model writes.")] = False,
    mix: Annotated[bool, typer.Option(help="Blend your text with prose, code, languages and chat.")] = True,
    effort: Annotated[
        str, typer.Option(help="quick, or thorough: a better model, in some three times as long.")
    ] = "quick",
    trellis: Annotated[
        bool, typer.Option(help="Use trellis codes up to 3 bits: better, but slower on long prompts.")
    ] = True,
    seed: Annotated[int, typer.Option(help="For the calibration's random choices.")] = 0,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the model that is there.")] = False,
    threads: options.Threads = None,
    as_json: options.JsonFlag = False,
) -> None:
    """Save a float model, quantized, as a self-contained folder, or for llama.cpp or ONNX Runtime."""
    # Here, so that the other commands start sooner.
    from bitmill.calibration.onnx_matrices import is_onnx_file
    from bitmill.calibration.quantize_options import QuantizeOptions

    options.use_threads(threads)
    choices = QuantizeOptions(parse_bits(bits), bits_per_weight, calibration, calibrate, mix, effort, trellis, seed)
    if not is_onnx_file(model):
        choices.destination(output.expanduser(), overwrite=overwrite)  # Refuses a bad one before any download.
        fetching.fetch(model, choices.bits)
    with terminal.progress_callback() as progress:
        report = bitmill.quantize_model(model, output, **asdict(choices), overwrite=overwrite, progress=progress)
    terminal.note(f"Wrote {output}: {report.nbytes / 1e6:.1f} MB, at {report.bits_per_weight:.2f} bits per weight.")
    if as_json:
        terminal.print_json(asdict(report))
        return
    if report.perplexity is not None:
        print(
            f"On held-out parts of {'the text' if calibration else 'its own text'}: perplexity {report.perplexity:.2f} "
            f"against the float model's {report.float_perplexity:.2f}, and KL divergence {report.kl_divergence:.4f}"
        )
    if report.divergence:
        print_divergence(report.divergence)
