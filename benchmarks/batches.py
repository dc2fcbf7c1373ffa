"""Many sequences decoded in one step, beside one alone.

python benchmarks/batches.py [--write] MODEL ...
"""

from functools import partial
from pathlib import Path

import numpy as np
import report

import bitmill
from bitmill.engine.batch import Feed
from bitmill.engine.loading import load_decoder
from bitmill.measure.timing import interleave

COUNTS = (1, 2, 4, 8, 16)
DEPTH = 128
THREADS = 2
ROUNDS = 15

rng = np.random.default_rng(0)


def decode(decoder, sequences):
    """Each sequence gets a token of its own, and so experts of its own."""
    ids = rng.integers(decoder.graph.vocabulary, size=(len(sequences), 1)).tolist()
    decoder.step(list(map(Feed, sequences, ids)))
    for sequence in sequences:
        sequence.rewind(DEPTH)


def compare(model):
    decoder = load_decoder(model)
    sequences = [decoder.sequence() for _ in range(max(COUNTS))]
    prompts = rng.integers(decoder.graph.vocabulary, size=(len(sequences), DEPTH)).tolist()
    decoder.step(list(map(Feed, sequences, prompts)))
    seconds = interleave({count: partial(decode, decoder, sequences[:count]) for count in COUNTS}, ROUNDS)
    for count in COUNTS:
        yield {
            "Model": Path(model).name,
            "Sequences": count,
            "Tokens/s": f"{count / seconds[count]:.0f}",
            "Over one": f"{count * seconds[1] / seconds[count]:.2f}x",
        }


def main():
    parser = report.parser(__doc__)
    parser.add_argument("models", nargs="+")
    arguments = parser.parse_args()
    bitmill.set_num_threads(THREADS)
    report.deliver(
        "batches", (row for model in arguments.models for row in compare(model)), "llvmlite", arguments.write
    )


if __name__ == "__main__":
    main()
