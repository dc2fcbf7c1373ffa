"""`bitmill serve`."""

import logging
import os
from typing import Annotated

import typer

from bitmill.base import memory
from bitmill.cli import options, terminal
from bitmill.cli.flags import with_flags
from bitmill.engine.load_options import LoadOptions


@with_flags("load_options", LoadOptions)
def serve(
    models: Annotated[
        list[str] | None,
        options.model_argument(
            "Language models and encoders. With none, all that `bitmill list` shows.", as_typed=True
        ),
    ] = None,
    alias: Annotated[list[str] | None, typer.Option(help="NAME=MODEL, a further name. Repeatable.")] = None,
    keep_alive: Annotated[
        float | None,
        typer.Option(
            help="Seconds until an idle model is unloaded. -1 is never.", show_default="300, or never if named"
        ),
    ] = None,
    allow_pull: Annotated[bool, typer.Option("--allow-pull", help="Let clients download from Hugging Face.")] = False,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8080,
    api_key: Annotated[
        list[str] | None, typer.Option(envvar="BITMILL_API_KEY", help="Clients must send it. Repeatable.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(help="A further name for the Host header. Repeatable, and may hold *.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(help="A web page's origin that may ask. Repeatable, and may hold *.")
    ] = None,
    *,
    load_options: LoadOptions,
    threads: options.Threads = None,
) -> None:
    """Serve OpenAI's, Anthropic's and Ollama's APIs, and a chat page."""
    # Here, so that the other commands start sooner.
    from bitmill.server import app, guard, hosting, registry, service

    memory.use_one_heap()
    options.use_threads(threads)
    if not api_key and os.environ.get("BITMILL_API_KEY"):
        raise ValueError("BITMILL_API_KEY holds only spaces. Set a key, or unset it.")
    rules = guard.Guard(api_key or None, allow_host or (), allow_origin or ())
    names = models or []
    app.check_pulls(names, allow_pull)
    if odd := [each for each in alias or () if not all(each.partition("="))]:
        raise ValueError(f"--alias takes NAME=MODEL, not {odd[0]!r}.")
    aliases = dict(each.split("=", 1) for each in alias or ())
    with hosting.listen(host, port) as listener:
        options.fetch_models(list(map(options.in_full, names)), load_options)
        with terminal.progress_callback() as progress:
            loaded = registry.ModelRegistry.load(names, load_options, progress, aliases=aliases, keep_alive=keep_alive)
        logging.basicConfig(format="%(asctime)s %(message)s")
        logging.getLogger("bitmill.server").setLevel(logging.INFO)
        if not api_key and not guard.is_loopback(listener.getsockname()[0]):
            terminal.note("Warning: anyone who can reach this address can use the models. Set --api-key.", "yellow")
        url = hosting.url_of(listener)
        terminal.note(f"Serving {', '.join(names) or 'the models of `bitmill list`'} at {url}/v1", "none")
        terminal.note(f"To chat, open {url} in a browser.", "none")
        hosting.run(rules.around(app.routed(service.Service(loaded), allow_pull)), listener)
