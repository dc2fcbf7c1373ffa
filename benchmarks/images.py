"""From a photo to the first token, through `bitmill serve` and llama.cpp's server.

python benchmarks/images.py [--write] --peer LLAMA_SERVER FILE.gguf MMPROJ.gguf ...

Both run FILE. bitmill takes the first MMPROJ. llama.cpp tries each, with and without flash attention, and its best
counts. Every request has a new photo, so no cache answers it.
"""

import base64
import contextlib
import io
import json
import statistics
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np
import report
from PIL import Image
from server import started

PHOTOS = {"12 megapixels": (4032, 3024), "1 megapixel, wide": (1600, 640)}
ROUNDS = 3

rng = np.random.default_rng(0)


def photo(size):
    smooth = Image.fromarray(rng.integers(0, 256, (60, 80, 3), np.uint8)).resize(size)
    grainy = np.asarray(smooth) // 8 * 7 + rng.integers(0, 24, (size[1], size[0], 3), np.uint8)
    Image.fromarray(grainy).save(file := io.BytesIO(), "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def first_token(port, url):
    """Returns the seconds, and the prompt's tokens."""
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is in this photo?"}]
    body = json.dumps({"messages": [{"role": "user", "content": parts}], "max_tokens": 1}).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions", body, {"Content-Type": "application/json"}
    )
    begun = time.perf_counter()
    with opener.open(request) as response:
        tokens = json.load(response)["usage"]["prompt_tokens"]
    return time.perf_counter() - begun, tokens


def rows(arguments):
    commands = {"bitmill": [sys.executable, "-m", "bitmill", "serve", arguments.file, "--mmproj", arguments.mmproj[0]]}
    for mmproj in arguments.mmproj:
        for flash in ("on", "off"):
            name = f"{Path(mmproj).stem.rpartition('-')[2].upper()}, flash attention {flash}"
            commands[name] = [arguments.peer, "-m", arguments.file, "--mmproj", mmproj, "-fa", flash, "-np", 1]
    with contextlib.ExitStack() as stack:
        ports = {name: stack.enter_context(started(*command)) for name, command in commands.items()}
        url = photo((1600, 100))
        trial = {name: first_token(port, url)[0] for name, port in ports.items()}
        best = min(list(trial)[1:], key=trial.get)
        for kind, size in PHOTOS.items():
            urls = [photo(size) for _ in range(ROUNDS)]
            runs = zip(*([first_token(ports[name], url) for name in ("bitmill", best)] for url in urls), strict=True)
            (ours, our_tokens), (theirs, their_tokens) = (
                map(statistics.median, zip(*run, strict=True)) for run in runs
            )
            yield {
                "File": Path(arguments.file).stem,
                "Photo": kind,
                "Prompt's tokens, ours and theirs": f"{our_tokens}, {their_tokens}",
                "Seconds": f"{ours:.2f}",
                "llama.cpp": f"{theirs:.2f} ({best})",
                "Speed-up": f"{theirs / ours:.2f}x",
            }


if __name__ == "__main__":
    parser = report.parser(__doc__)
    parser.add_argument("--peer", required=True)
    parser.add_argument("file")
    parser.add_argument("mmproj", nargs="+")
    arguments = parser.parse_args()
    report.deliver("images", rows(arguments), "llama-cpp-python", arguments.write)
