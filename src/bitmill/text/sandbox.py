"""Runs chat templates, which come from strangers, within limits of time and memory.

Jinja's sandbox keeps a template from Python's objects, but not from a loop without end or from a string of many
gigabytes, and one operation of C can make either. So templates run in a process that can be ended.
"""

import atexit
import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from bitmill.text.limits import MOST_CHARACTERS

SECONDS = 5
MEGABYTES = 512
_SCRIPT = Path(__file__).with_name("template_worker.py")


class TemplateRefusal(Exception):
    """The template called `raise_exception`."""


class TemplateFailure(Exception):
    pass


class _Worker:
    def __init__(self) -> None:
        # On Windows, a virtual environment's python.exe only launches the real one, which we must watch.
        python = getattr(sys, "_base_executable", sys.executable) if sys.platform == "win32" else sys.executable
        self.process = subprocess.Popen(
            [python, "-P", "-S", _SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd=_SCRIPT.parent,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        self._took_too_much = False
        self._send([str(Path(entry).absolute()) for entry in sys.path])

    def ask(self, request: dict[str, Any]) -> dict[str, str]:
        assert self.process.stdout
        started = time.monotonic()
        answered = threading.Event()
        threading.Thread(target=self._watch_memory, args=(answered,), daemon=True).start()
        try:
            self._send(request)
            line = self.process.stdout.readline()
        finally:
            answered.set()
        if line.endswith(b"\n"):
            return dict(json.loads(line))
        if self._took_too_much:
            raise TemplateFailure(f"it took more than {MEGABYTES} MB of memory")
        if time.monotonic() - started >= SECONDS:
            raise TemplateFailure(f"it took more than {SECONDS} seconds")
        raise TemplateFailure(f"its process, {self.process.args!r}, ended with status {self.process.wait()}")

    def stop(self) -> None:
        self.process.kill()
        with contextlib.suppress(OSError), self.process:  # Closes the pipes, and waits.
            pass

    def _send(self, message: Any) -> None:
        assert self.process.stdin
        with contextlib.suppress(OSError):  # If it has ended, the missing reply shows that.
            self.process.stdin.write(json.dumps(message).encode() + b"\n")
            self.process.stdin.flush()

    def _watch_memory(self, answered: threading.Event) -> None:
        with contextlib.suppress(psutil.Error):
            while not answered.wait(0.005):
                if psutil.Process(self.process.pid).memory_info().rss > MEGABYTES << 20:
                    self._took_too_much = True
                    self.process.kill()


_lock = threading.RLock()
_worker: _Worker | None = None


def start() -> _Worker:
    """Call it early, and the worker gets ready while a model loads. One serves all models."""
    global _worker
    with _lock:
        if _worker and _worker.process.poll() is not None:
            _stop()
        _worker = _worker or _Worker()
        return _worker


def render(source: str, variables: dict[str, Any]) -> str:
    request = {"source": source, "variables": variables, "most_characters": 2 * MOST_CHARACTERS, "seconds": SECONDS}
    with _lock:
        try:
            reply = start().ask(request)
        except BaseException:  # After Ctrl-C, the next request would get this one's reply.
            _stop()
            raise
    if "refusal" in reply:
        raise TemplateRefusal(reply["refusal"])
    if "failure" in reply:
        raise TemplateFailure(reply["failure"])
    return reply["text"]


@atexit.register
def _stop() -> None:
    global _worker
    worker = _worker
    _worker = None
    if worker:
        worker.stop()


def _forget_parents_worker() -> None:
    global _lock, _worker
    if _worker:
        _worker.process.returncode = 0  # It is not this process's to wait for.
    _lock = threading.RLock()
    _worker = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_worker)
