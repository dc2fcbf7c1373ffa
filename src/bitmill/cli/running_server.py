"""`bitmill ps` and `bitmill stop`, which ask a server that is running."""

import datetime
import json
import urllib.error
import urllib.request
from typing import Annotated, Any

import typer

from bitmill.cli import options, terminal

Host = Annotated[str, typer.Option(help="The server's address.")]
Port = Annotated[int, typer.Option(min=1, max=65535, help="The server's port.")]
ApiKey = Annotated[str, typer.Option(envvar="BITMILL_API_KEY", help="The server's key.", show_default=False)]

_PATIENCE_SECONDS = 60
_YEAR = datetime.timedelta(365)


def ps(host: Host = "127.0.0.1", port: Port = 8080, api_key: ApiKey = "", as_json: options.JsonFlag = False) -> None:
    """List the models that a running server has in memory."""
    models = _ask(host, port, api_key, "ps")["models"]
    if as_json:
        terminal.print_json(models)
    elif not models:
        terminal.note("The server has no model in memory.")
    else:
        rows = ((each["name"], _leaving(each), terminal.size(each["size"]), each["requests"]) for each in models)
        terminal.print_table(("Model", "Unloads", "Memory", "Requests"), rows, text_columns=2)


def stop(
    model: Annotated[str, options.model_argument("As `bitmill ps` names it.", as_typed=True)],
    host: Host = "127.0.0.1",
    port: Port = 8080,
    api_key: ApiKey = "",
) -> None:
    """Have a running server unload a model, once its requests have ended."""
    _ask(host, port, api_key, "generate", {"model": model, "keep_alive": 0})


def _leaving(model: dict[str, Any]) -> str:
    left = datetime.datetime.fromisoformat(model["expires_at"]) - datetime.datetime.now(datetime.UTC)
    return "never" if left > _YEAR else f"in {datetime.timedelta(seconds=max(round(left.total_seconds()), 0))}"


def _ask(host: str, port: int, api_key: str, path: str, body: object = None) -> Any:
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    headers = {"Authorization": f"Bearer {keys[0]}"} if (keys := api_key.split()) else {}
    request = urllib.request.Request(f"{address}/api/{path}", json.dumps(body).encode() if body else None, headers)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # A proxy must not see the key.
    try:
        with direct.open(request, timeout=_PATIENCE_SECONDS) as response:
            return json.load(response)
    except urllib.error.HTTPError as refusal:
        is_ours = refusal.headers.get_content_type() == "application/json"
        raise ValueError(json.load(refusal).get("error") if is_ours else f"{address} is not bitmill.") from None
    except OSError:
        raise OSError(f"No server answers at {address}. Start one with `bitmill serve`, or give its --port.") from None
