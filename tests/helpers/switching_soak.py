"""Clients switch among three models that do not fit together, hang up, and have the server killed while it loads.

python tests/helpers/switching_soak.py MODEL [--minutes N] [--clients N] [--memory-gb X]

MODEL is a float model, such as SmolLM2-135M. It is rounded to three widths.
"""

import argparse
import contextlib
import os
import re
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import psutil
from serving import Clients, wait_for

import bitmill

MOST_REQUESTS = 10_000  # For each client.
LIVES = 4  # Of the server. All but the last end in SIGKILL.
IDLE_BYTES = 200e6
PYTHONS_BYTES = 250e6  # Beside the budget, with a model's tokenizer and a layer that is being packed.
PROMPTS = ["Name a river.", "Count to ten.", "Why is the sky blue? " * 30]
SETTINGS = {"temperature": 1.0, "seed": 1, "top_k": 40, "top_p": 0.9}


def load(url, expected, seed, end):
    clients, rng, seen = Clients(url), np.random.default_rng(seed), Counter()
    while time.monotonic() < end and seen.total() < MOST_REQUESTS:
        (name, prompt), text = list(expected.items())[rng.integers(len(expected))]
        try:
            if rng.random() < 0.3:
                with clients.open("completions", {"model": name, "prompt": prompt, "max_tokens": 200}):
                    time.sleep(rng.random() / 2)
                seen["hang-up"] += 1
                continue
            body = {"model": name, "prompt": prompt, "options": SETTINGS | {"num_predict": 8}, "stream": False}
            reply = clients.http.post("/api/generate", json=body)
        except (httpx.NetworkError, httpx.RemoteProtocolError, ConnectionError):
            return seen + Counter(["cut by a kill"])
        assert (reply.status_code, reply.json().get("response")) == (200, text), reply.text
        seen["same text"] += 1
    return seen


@contextlib.contextmanager
def started(log, memory_gb):
    flags = ["--port", "0", "--memory-gb", str(memory_gb), "--keep-alive", "3", "--prompt-cache-gb", "0.1"]
    with log.open("w") as errors:
        server = psutil.Popen([sys.executable, "-m", "bitmill", "serve", *flags], stderr=errors)
    try:
        wait_for(lambda: "Serving" in log.read_text())
        yield server, re.search(r"http://[\d.:]+", log.read_text())[0]
        assert not re.search(r" 5\d\d in |Traceback|Error", log.read_text()), log.read_text()[-2000:]
    finally:
        if server.poll() is None:
            server.kill()


def life(number, expected, log, arguments):
    is_last = number == LIVES - 1
    end = time.monotonic() + 60 * arguments.minutes / LIVES
    with started(log, arguments.memory_gb) as (server, url), ThreadPoolExecutor(arguments.clients) as pool:
        seeds = range(number * arguments.clients, (number + 1) * arguments.clients)
        loads = [pool.submit(load, url, expected, seed, end + 30 * (not is_last)) for seed in seeds]
        peak = 0
        while time.monotonic() < end:
            peak = max(peak, server.memory_info().rss)
            time.sleep(0.02)
        if not is_last:
            unloads = log.read_text().count("Unloaded")
            wait_for(lambda: log.read_text().count("Unloaded") > unloads)  # A load follows at once.
            server.kill()
        seen = sum((each.result() for each in loads), Counter())
        print(f"{dict(seen)}, {log.read_text().count('Loaded')} loads, at most {peak / 1e6:.0f} MB")
        assert peak < arguments.memory_gb * 1e9 + PYTHONS_BYTES
        if is_last:
            assert not seen["cut by a kill"]
            require_idle(server, log)


def require_idle(server, log):
    wait_for(lambda: log.read_text().count("Unloaded") == log.read_text().count("Loaded"))
    time.sleep(1)  # For the last of its memory to go back.
    share = server.cpu_percent(5)
    print(f"With nothing loaded: {server.memory_info().rss / 1e6:.0f} MB, and {share}% of a core")
    assert server.memory_info().rss < IDLE_BYTES and share < 0.3
    server.terminate()
    assert server.wait(30) == 0  # It would wait for a request that is stuck.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--memory-gb", type=float, default=0.25)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        os.environ["BITMILL_CACHE_DIR"] = str(root / "cache")
        expected = {}
        for bits in (4, 5, 6):
            bitmill.quantize_model(arguments.model, root / f"bits{bits}", bits=bits)
            model = bitmill.load(root / f"bits{bits}")  # From here on, `bitmill list` has it.
            expected |= {(f"bits{bits}", each): model.generate(each, max_tokens=8, **SETTINGS) for each in PROMPTS}
        for number in range(LIVES):
            life(number, expected, root / "log", arguments)


if __name__ == "__main__":
    main()
