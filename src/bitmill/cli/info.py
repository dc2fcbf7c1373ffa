"""`bitmill info`."""

import contextlib
import math
import shlex
import sys
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

import bitmill
from bitmill.base.errors import FormatError
from bitmill.base.memory import room_for_weights
from bitmill.checkpoints import recipe
from bitmill.checkpoints.checkpoint import Checkpoint
from bitmill.checkpoints.description import as_it_is_meant, describe
from bitmill.checkpoints.store import calibrations, drafts, model_cache, prompts
from bitmill.checkpoints.tensor_file import TensorFile
from bitmill.checkpoints.weights import open_weights
from bitmill.cli import fetching, options, terminal
from bitmill.cli.bench.estimate import Estimate
from bitmill.runtime import pool
from bitmill.simd import host, targets
from bitmill.simd.jit import cache
from bitmill.simd.tuning import saved, table

_USES = {"chat": "chats", "complete": "continues text", "embed": "embeds texts", "rank": "ranks texts"}
_MAX_DRAFT_SHARE = 0.2  # Of the weights that a token uses. A larger draft model costs what it saves.


def info(
    path: Annotated[str | None, options.model_argument("A model to describe.")] = None,
    lists_tensors: Annotated[
        bool | None, typer.Option("--tensors/--no-tensors", help="List its tensors.", show_default="only into a pipe")
    ] = None,
    threads: options.Threads = None,
    as_json: options.JsonFlag = False,
) -> None:
    """Show the CPU, the threads and the caches; or what a model can do, how to run it and how fast it will be."""
    options.use_threads(threads)
    if path is None:
        _show_machine(as_json)
        return
    tensors = _tensors_of(open_weights(fetching.fetch(path)))
    try:
        model = _described(path)
    except (ValueError, TypeError, OSError) as error:  # Its tensors are still worth seeing.
        model = {"refusal": str(error)}
    if as_json:
        terminal.print_json({"tensors": tensors} | model)
        return
    _show_model(path, model)
    if lists_tensors or (lists_tensors is None and ("refusal" in model or not sys.stdout.isatty())):
        print()
        _show_tensors(tensors)


def _tensors_of(weights: TensorFile) -> list[dict[str, Any]]:
    return [
        {"name": name, "type": e.type, "shape": weights[name].shape if e.shape is None else e.shape, "nbytes": e.nbytes}
        for name, e in weights.entries.items()
    ]


def _show_tensors(tensors: list[dict[str, Any]]) -> None:
    def bits(nbytes: int, count: int) -> str:
        return f"{8 * nbytes / max(count, 1):.2f}"

    rows = (
        (
            each["name"],
            each["type"],
            " x ".join(map(str, each["shape"])),
            bits(each["nbytes"], math.prod(each["shape"])),
        )
        for each in tensors
    )
    terminal.print_table(("Tensor", "Type", "Shape", "Bits per weight"), rows)
    count = sum(math.prod(each["shape"]) for each in tensors)
    nbytes = sum(each["nbytes"] for each in tensors)
    counts = f"{terminal.counted(len(tensors), 'tensor')}, {count:,} weights"
    print(f"{counts}, {nbytes / 1e6:.1f} MB, {bits(nbytes, count)} bits per weight")


def _described(name: str) -> dict[str, Any]:
    source = as_it_is_meant(name)
    own = describe(source)
    model = shlex.quote(name)
    estimate = Estimate.of(source)
    return {
        "family": source.config.get("model_type", str),
        "context": source.graph().context,
        "is_quantized": source.is_quantized,
        "writes_text": source.predicts,
        "task": own.task,
        "knows_tools": own.knows_tools,
        "thinks": own.thinks,
        "fills_in": own.fills_in,
        "sampling": own.sampling,
        "is_mixture": source.expert_share > 0,
        **_drafts(name, source, estimate),
        "commands": [
            f"bitmill run {model}" if source.predicts else f"bitmill embed {model} TEXT",
            f"bitmill serve {model}",
        ],
        "cpu": host.cpu_name(),
        "threads": bitmill.get_num_threads(),
    } | asdict(estimate)


def _drafts(name: str, source: Checkpoint, estimate: Estimate) -> dict[str, str | None]:
    """Returns the file of a drafter that runs by default, or else a smaller model that could be given as the draft."""
    spare = room_for_weights() - estimate.nbytes
    with contextlib.suppress(FormatError):  # The model runs without it.
        if source.predicts and (own := drafts.drafter_at_hand(name, source)):
            fits = recipe.estimated_bytes(own.checkpoint, None) <= spare
            return {"drafter": str(own.checkpoint.stored.path) if fits else None, "draft": None}
    largest = estimate.active_weights * _MAX_DRAFT_SHARE
    return {"drafter": None, "draft": drafts.smaller_model(source, largest, spare) if source.predicts else None}


def _show_model(name: str, model: dict[str, Any]) -> None:
    if "refusal" in model:
        terminal.print_facts({"Does not run": model["refusal"]})
        return
    prompt, answer = (" to ".join(map(terminal.rounded, model[each])) for each in ("prompt_speed", "answer_speed"))
    fit = fetching.fit_in_memory(
        name, model["nbytes"], None if model["is_quantized"] else model["weights"], model["is_mixture"]
    )
    speeds = f"{prompt} tokens a second read" + f", and {answer} written" * model["writes_text"]
    facts = {
        "Model": f"{model['family']}, with a context of {model['context']:,} tokens",
        **_abilities(model),
        "Weights": f"{model['weights'] / 1e6:,.0f} million, of which a token uses {model['active_weights'] / 1e6:,.0f}",
        "Memory": f"about {terminal.size(model['nbytes'])}, {fit}",
        "Expect": f"{speeds}, in a short context on {terminal.counted(model['threads'], 'thread')}",
    }
    if model["drafter"]:
        facts["Draft"] = f"speculative decoding uses the drafter in {model['drafter']}"
    elif model["draft"]:
        facts["Draft"] = f"it may answer faster, with the same tokens, given --draft {shlex.quote(model['draft'])}"
    terminal.print_facts(facts | dict(zip(("Run it", "Serve it"), model["commands"], strict=True)))


def _abilities(model: dict[str, Any]) -> dict[str, str]:
    facts = {"Use": _USES[model["task"]] + ", and fills in the middle" * model["fills_in"]}
    if model["task"] == "chat":
        facts["Tools"] = "yes" if model["knows_tools"] else "not trained for them, but it can be told of them"
        facts["Thinking"] = "yes" if model["thinks"] else "no"
    if model["writes_text"]:
        facts["Sampling"] = ", ".join(f"{name} {value:g}" for name, value in model["sampling"].items())
    return facts


def _show_machine(as_json: bool) -> None:
    folders = {
        "Kernel cache": cache.folder(),
        "Model cache": model_cache.folder(),
        "Prompt cache": prompts.folder(),
        "Calibrations": calibrations.folder(),
    }
    caches = {name: _contents(folder) for name, folder in folders.items()}
    versions = {name: version(name) for name in ("bitmill", "llvmlite")}
    target = targets.current().name
    facts = {"CPU": host.cpu_name(), "Target": target, "Tuning": _tuning_source(), "Threads": bitmill.get_num_threads()}
    facts |= {"NUMA nodes": len(pool.machine().nodes) or 1}
    if as_json:
        named = {name.lower().replace(" ", "_"): fact for name, fact in (facts | caches).items()}
        terminal.print_json(
            {"versions": versions, "targets": list(targets.available()), "decode_threads": pool.decode_threads()}
            | named
        )
        return
    if (for_decode := pool.decode_threads()) != [facts["Threads"]]:
        facts["Threads"] = f"{facts['Threads']}, and in decode {' or '.join(map(str, for_decode))}"
    facts["Target"] = f"{target} (this CPU runs {', '.join(targets.available())})"
    sizes = {
        name: f"{c['path']} ({terminal.counted(c['files'], 'file')}, {c['nbytes'] / 1e6:.1f} MB)"
        for name, c in caches.items()
    }
    terminal.print_facts({"Version": ", ".join(map(" ".join, versions.items()))} | facts | sizes)


def _tuning_source() -> str:
    own = (host.cpu(), targets.current().full_name)
    if saved.path(*own).is_file():
        return f"measured here, in {saved.path(*own)}"
    row = table.nearest_row(*own)
    source = f"as measured on {row[0]}, target {row[1]}" if row else "the target's defaults"
    return source if row == own else f"{source}. `bitmill bench --tune` measures this CPU."


def _contents(folder: Path) -> dict[str, Any]:
    sizes = [file.stat().st_size for file in folder.rglob("*") if file.is_file()]
    return {"path": folder, "files": len(sizes), "nbytes": sum(sizes)}
