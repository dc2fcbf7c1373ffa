"""Runs chat templates, which come from strangers, within limits of time and memory.

Jinja's sandbox keeps a template from Python's objects, but not from a loop without end or from a string of many
gigabytes, and one operation of C can make either. So templates run in a process that can be ended.
"""

import atexit
import contextlib
import json
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from bitmill.base import cancellation, memory
from bitmill.text.limits import MAX_CHARACTERS
from bitmill.text.templates import go
from bitmill.text.templates.template_worker import IS_GO

SECONDS = 5
MEGABYTES = 512
_MAX_WORKERS_PER_TEMPLATE = 8
_MAX_IDLE_WORKERS = 2
_SECONDS_BEFORE_NEW_WORKER = 0.1  # About what starting one takes.
_SCRIPT = Path(__file__).with_name("template_worker.py")


class TemplateRefusal(Exception):
    """The template called `raise_exception`."""


class TemplateFailure(Exception):
    """The template gave no text."""


class TemplateError(TemplateFailure):
    """The template raised an error, and passed no limit."""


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
        # For each request, the events of its answer and of its cancellation. None ends the watch.
        self._to_watch: queue.SimpleQueue[tuple[threading.Event, threading.Event] | None] = queue.SimpleQueue()
        try:  # One thread serves all requests, since memory may be too short for another by then.
            with memory.starting_thread():
                threading.Thread(target=self._watch, daemon=True).start()
        except MemoryError:
            self.stop()
            raise
        self._send([str(Path(entry).absolute()) for entry in sys.path])

    def ask(self, request: dict[str, Any]) -> dict[str, str]:
        assert self.process.stdout
        started = time.monotonic()
        answered = threading.Event()
        self._to_watch.put((answered, cancellation.event()))
        try:
            self._send(request)
            line = self.process.stdout.readline()
        finally:
            answered.set()
        if line.endswith(b"\n"):
            return dict(json.loads(line))
        cancellation.check()
        if self._took_too_much:
            raise TemplateFailure(f"it took more than {MEGABYTES} MB of memory")
        if time.monotonic() - started >= SECONDS:
            raise TemplateFailure(f"it took more than {SECONDS} seconds")
        raise TemplateFailure(f"its process, {self.process.args!r}, ended with status {self.process.wait()}")

    def stop(self) -> None:
        self._to_watch.put(None)
        self.process.kill()
        with contextlib.suppress(OSError), self.process:  # Closes the pipes, and waits.
            pass

    def _send(self, message: Any) -> None:
        assert self.process.stdin
        with contextlib.suppress(OSError):  # If it has ended, the missing reply shows that.
            self.process.stdin.write(json.dumps(message).encode() + b"\n")
            self.process.stdin.flush()

    def _watch(self) -> None:
        while events := self._to_watch.get():
            self._watch_request(*events)

    def _watch_request(self, answered: threading.Event, cancelled: threading.Event) -> None:
        with contextlib.suppress(psutil.Error):
            while not answered.wait(0.005):
                self._took_too_much |= psutil.Process(self.process.pid).memory_info().rss > MEGABYTES << 20
                if self._took_too_much or cancelled.is_set():
                    self.process.kill()


class _Pool:
    """The pool grows while all its workers are busy, so that a slow chat holds up no other."""

    def __init__(self) -> None:
        self.idle: list[_Worker] = []
        self.busy: dict[_Worker, str] = {}  # With the template that each is running.
        self._changed = threading.Condition()

    def start(self) -> None:
        with self._changed:
            if not self.idle and not self.busy:
                self.idle.append(_Worker())

    @contextlib.contextmanager
    def worker_for(self, source: str) -> Iterator[_Worker]:
        with self._changed:
            self._changed.wait_for(lambda: self.idle or not self.busy, _SECONDS_BEFORE_NEW_WORKER)
            while list(self.busy.values()).count(source) >= _MAX_WORKERS_PER_TEMPLATE:
                self._changed.wait(_SECONDS_BEFORE_NEW_WORKER)
                cancellation.check()
            while self.idle and self.idle[-1].process.poll() is not None:
                self.idle.pop().stop()
            worker = self.idle.pop() if self.idle else _Worker()
            self.busy[worker] = source
        is_kept = False
        try:
            yield worker
            is_kept = True  # After an error or Ctrl-C, the next request could get this one's reply.
        finally:
            with self._changed:
                del self.busy[worker]
                if is_kept := is_kept and len(self.idle) < _MAX_IDLE_WORKERS:
                    self.idle.append(worker)
                self._changed.notify_all()
            if not is_kept:
                worker.stop()


_pool = _Pool()


def start() -> None:
    """Call it early, and a worker gets ready while a model loads."""
    _pool.start()


def render(source: str, variables: dict[str, Any]) -> str:
    variables = variables | {IS_GO: source.startswith(go.MARK)}
    source = source.removeprefix(go.MARK)
    request = {"source": source, "variables": variables, "max_characters": 2 * MAX_CHARACTERS, "seconds": SECONDS}
    with _pool.worker_for(source) as worker:
        reply = worker.ask(request)
    if "refusal" in reply:
        raise TemplateRefusal(reply["refusal"])
    if "failure" in reply:
        raise TemplateError(reply["failure"])
    return reply["text"]


@atexit.register
def _stop() -> None:
    for worker in [*_pool.idle, *_pool.busy]:
        worker.stop()


def _forget_parents_workers() -> None:
    global _pool
    for worker in [*_pool.idle, *_pool.busy]:
        worker.process.returncode = 0  # It is not this process's to wait for.
    _pool = _Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_workers)
