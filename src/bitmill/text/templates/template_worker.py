"""The process in which chat templates run. It is started by its path, and imports nothing that is slow to load.

Its first line of input is the import path. After that, each line of JSON gets one in reply.
"""

import datetime
import faulthandler
import functools
import json
import os
import re
import signal
import sys
from typing import Any, NoReturn

DATE = "the date"  # A variable that no template can name. It stands in for the clock.
ANY_DAY = {DATE: "2026-01-15"}  # Variables for a prompt that must be the same every day.
IS_GO = "is in Go"  # Another such.


class _Refusal(Exception):
    pass


def _refuse(message: str) -> NoReturn:
    raise _Refusal(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@functools.lru_cache(maxsize=16)
def _compiled(source: str) -> Any:
    """Compiles a template with the syntax, filters and functions that transformers gives it."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _refuse
    # These two tags only mark text for training.
    return sandbox.from_string(re.sub(r"(\{%-?)\s*(end)?generation\s*(-?%\})", r"\1 set _ = 0 \3", source))


def _rendered(source: str, variables: dict[str, Any], now: datetime.datetime) -> str:
    if variables.get(IS_GO):
        from bitmill.text.templates.go import chat

        return chat.render(source, variables, now.date())
    return str(_compiled(source).render({"strftime_now": lambda form: now.strftime(form)} | variables))


def _reply(source: str, variables: dict[str, Any], max_characters: int) -> dict[str, str]:
    try:
        now = datetime.datetime.fromisoformat(variables[DATE]) if DATE in variables else datetime.datetime.now()
        text = _rendered(source, variables, now)
    except _Refusal as refusal:
        return {"refusal": f"{refusal!s:.1000}"}
    except Exception as error:
        return {"failure": f"{str(error) or type(error).__name__:.1000}"}
    return {"text": text} if len(text) <= max_characters else {"failure": f"it made {len(text):,} characters"}


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the program that started this one.
    sys.path[:] = json.loads(sys.stdin.buffer.readline())
    _compiled("")
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for line in sys.stdin.buffer:
        request = json.loads(line)
        # This watchdog needs no GIL, and works even if the parent has been killed.
        faulthandler.dump_traceback_later(request.pop("seconds"), file=nowhere, exit=True)
        reply = _reply(**request)
        faulthandler.cancel_dump_traceback_later()
        sys.stdout.buffer.write(json.dumps(reply).encode() + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
