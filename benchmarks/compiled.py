"""Compiled models beside stock ONNX Runtime, in the tests' program in C. Needs `cc`, and the headers in `ORT_INCLUDE`.

python benchmarks/compiled.py [--write] LABEL=MODEL.onnx ...

The models are decoders from genai's builder with heads of 64, such as those that genai.py leaves in its folder.
"""

import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests" / "helpers"))

import c_host
import numpy as np
import report

import bitmill

PROMPT = 64
ANSWER = 64
ROUNDS = 5


def compare(label, model, folder):
    host = c_host.build(folder)
    bitmill.onnx.compile(model, compiled := folder / "compiled")
    runs = [[c_host.run(host, each, PROMPT, ANSWER)[:4] for each in (compiled, model)] for _ in range(ROUNDS)]
    ready, prompt, answer, peak = np.median(runs, axis=0).T
    return {
        "Model": label,
        "Session, seconds": "{:.2f} against {:.2f}".format(*ready),
        "Peak MB": "{:.0f} against {:.0f}".format(*peak / 1e6),
        "Decode, tokens/s": "{:.0f} against {:.0f}".format(*ANSWER / answer),
        "Decode speed-up": f"{answer[1] / answer[0]:.2f}x",
        "Prefill speed-up": f"{prompt[1] / prompt[0]:.2f}x",
    }


def main():
    parser = report.parser(__doc__)
    parser.add_argument("models", nargs="+")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = (compare(*each.rsplit("=", 1), Path(folder)) for each in arguments.models)
        report.deliver("compiled", rows, "onnxruntime", arguments.write)


if __name__ == "__main__":
    main()
