"""Runs the application in uvicorn."""

import asyncio
import signal
import socket
from concurrent.futures import Future

import uvicorn
from starlette.types import ASGIApp

from bitmill.server import limits
from bitmill.server.connections import KEEP_ALIVE_SECONDS, WatchedConnection

_SEND_BUFFER_BYTES = 1 << 18  # A larger one would hide for minutes that a slow client is still reading.


class _Server(uvicorn.Server):
    """uvicorn looks ten times a second whether it should exit. This one sleeps until it should."""

    def __init__(self, config: uvicorn.Config) -> None:
        self._exiting: Future[None] = Future()
        super().__init__(config)

    @property
    def should_exit(self) -> bool:
        return self._exiting.done()

    @should_exit.setter
    def should_exit(self, value: bool) -> None:
        if value and not self.should_exit:
            self._exiting.set_result(None)

    async def main_loop(self) -> None:
        await self.on_tick(0)
        # The future may be set in a signal handler. `asyncio.wrap_future` does not always wake the loop from there.
        loop, exiting = asyncio.get_running_loop(), asyncio.Event()
        self._exiting.add_done_callback(lambda _: loop.call_soon_threadsafe(exiting.set))
        await exiting.wait()


def listen(host: str, port: int) -> socket.socket:
    """Call it before the models load, so that a port in use is found at once."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise OSError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def server_for(app: ASGIApp) -> uvicorn.Server:
    """uvicorn's own log of requests would show their query strings."""
    config = uvicorn.Config(
        app,
        http=WatchedConnection,
        ws="none",
        log_config=None,
        access_log=False,
        date_header=False,  # Nothing would keep it up to date.
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=limits.DRAIN_SECONDS,
    )
    return _Server(config)


def run(app: ASGIApp, listener: socket.socket) -> None:
    """Serves until SIGTERM or Ctrl-C, and then until the running answers have finished."""
    server = server_for(app)
    signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn raises the signal again when it has finished.
    server.run([listener])
