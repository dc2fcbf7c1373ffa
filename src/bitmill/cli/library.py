"""`bitmill pull`, `list` and `rm`. They import the hub's client late, because that is slow."""

import os
import warnings
from dataclasses import asdict
from typing import Annotated

import typer

from bitmill.checkpoints.description import as_it_is_meant, describe
from bitmill.checkpoints.store.hub.download import mend
from bitmill.checkpoints.store.hub.names import HubName
from bitmill.cli import fetching, options, terminal


def pull(
    models: Annotated[list[str], options.model_argument("Hugging Face names or addresses.", as_typed=True)],
    as_json: options.JsonFlag = False,
) -> None:
    """Download models, so that they run without the network. Files that are damaged are downloaded again."""
    for name in filter(None, (HubName.parse(name) for name in models if not os.path.lexists(name))):
        for file in mend(name):
            terminal.note(f"{file} was damaged, and has been downloaded again.", "yellow")
    paths = {name: fetching.fetch(name) for name in models}
    for model, path in paths.items():
        fetching.fetch_for_images(model, path)
    if as_json:
        terminal.print_json([{"name": name, "path": path} for name, path in paths.items()])
    else:
        print(terminal.printable("\n".join(map(str, paths.values()))))


def list_models(as_json: options.JsonFlag = False) -> None:
    """List the models on this machine, what each is for, and what they take on disk."""
    from bitmill.checkpoints.store import cached_models

    found = cached_models.cached_models()

    def use_of(each: cached_models.CachedModel) -> str:
        try:
            return describe(as_it_is_meant(each.offline_name)).task if each.is_whole else "cannot run"
        except (ValueError, TypeError, OSError):
            return "cannot run"

    with warnings.catch_warnings(action="ignore"):
        uses = {each: use_of(each) for each in found}
    if as_json:
        fields = ("name", "source", "downloaded_bytes", "cached_bytes", "is_whole")
        counts = ({"stopped_calibrations": len(each.calibrations), "use": uses[each]} for each in found)
        terminal.print_json([{n: getattr(each, n) for n in fields} | c for each, c in zip(found, counts, strict=True)])
        return
    if not found:
        terminal.note("There are no models here yet. `bitmill pull OWNER/MODEL` downloads one.")
        return

    def row(each: cached_models.CachedModel) -> list[str]:
        notes = [each.source]
        notes += [] if each.is_whole else ["gone" if each.source == cached_models.OWN else "incomplete"]
        notes += ["a stopped calibration"] if each.calibrations else []
        sizes = (terminal.size(nbytes) if nbytes else "-" for nbytes in (each.downloaded_bytes, each.cached_bytes))
        return [each.name, uses[each], ", ".join(notes), *sizes]

    terminal.print_table(("Model", "Use", "From", "Download", "Cache"), map(row, found), text_columns=3)
    downloaded, cached = (
        terminal.size(sum(getattr(e, n) for e in found)) for n in ("downloaded_bytes", "cached_bytes")
    )
    terminal.note(f"{downloaded} of downloads, and {cached} in bitmill's cache.")
    if "cannot run" in uses.values():
        terminal.note("`bitmill info MODEL` says why one cannot run.")


def rm(
    models: Annotated[list[str], options.model_argument("As `bitmill list` names them.")],
    keep_download: Annotated[bool, typer.Option("--keep-download", help="Delete only from bitmill's cache.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be deleted.")] = False,
    as_json: options.JsonFlag = False,
) -> None:
    """Delete models' downloads, and what bitmill has cached of them. Your own files and Ollama's stay."""
    from bitmill.checkpoints.store.removal import Removal

    removal = Removal(models, keeps_downloads=keep_download)
    total = terminal.size(sum(item.nbytes for item in removal.items))
    terminal.note(f"This {'would delete' if dry_run else 'deletes'} {total}:", "none")
    for item in removal.items:
        terminal.note(f"  {item.what}, {terminal.size(item.nbytes)}: {item.path}", "none")
    if removal.deletes_downloads:
        terminal.note("Other programs that use Hugging Face's cache would download it again.")
    if not dry_run:
        if not yes and not terminal.can_ask():
            raise ValueError("Nothing was deleted, because there is no terminal to ask at. Add --yes.")
        if not yes:
            typer.confirm("Delete?", abort=True, err=True)
        removal.run()
        for folder in removal.folders_left:
            terminal.note(f"{folder} stays, since it holds files that were not downloaded.", "yellow")
    if as_json:
        terminal.print_json(list(map(asdict, removal.items)))
