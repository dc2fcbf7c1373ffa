"""A real server on loopback, in this process, so that a test can reach its models."""

import contextlib
import json
import socket
import threading
import time

import anthropic
import httpx
import ollama
import openai
from engines import (
    in_one_engine,
)

from bitmill.server import app, hosting
from bitmill.server.guard import Guard
from bitmill.server.registry import ModelRegistry
from bitmill.server.service import Service


class Clients:
    def __init__(self, url, key="none"):
        self.url = url
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, timeout=120)
        self.ollama = ollama.Client(url, trust_env=False, timeout=120)
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)

    def post(self, path, body, **options):
        return self.http.post(f"/v1/{path}", content=json.dumps(body), **options)

    def metric(self, start):
        lines = self.http.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(start))

    def open(self, path, body, length=None):
        """A request on a bare socket, which nothing reads yet."""
        content, address = json.dumps(body).encode(), httpx.URL(self.url)
        connection = socket.create_connection((address.host, address.port), timeout=60)
        head = f"POST /v1/{path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(content)}\r\n\r\n"
        connection.sendall(head.encode() + content)
        return connection


@contextlib.contextmanager
def serving(models, api_key=None, hosts=(), origins=()):
    loaded = {name: model.loaded for name, model in models.items()}
    registry = ModelRegistry(in_one_engine(models.values()), loaded)
    with hosted(Guard(api_key, hosts, origins).around(app.routed(Service(registry))), api_key) as clients:
        yield clients


@contextlib.contextmanager
def hosted(application, api_key=None):
    server = hosting.server_for(application)
    server.config.lifespan = "off"  # A forced exit would cancel it noisily.
    with hosting.listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield Clients(hosting.url_of(listener), (api_key if isinstance(api_key, str) else None) or "none")
        finally:
            server.should_exit = server.force_exit = True
            thread.join(30)


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def events(response):
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]
