"""Speculative decoding, beside the same answers without it.

python benchmarks/speculative.py [--write] MODEL DRAFT

The two answers are made alternately, a few tokens at a time, so that the machine's drift meets both. Each row starts
with an engine that has learnt nothing. The draft's own prefill is on the clock, and the model's is not.
"""

import argparse
import inspect
import textwrap
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import report
from engine import PASSAGE, THREADS, fresh, request_for

import bitmill
from bitmill.engine.decoder import Decoder
from bitmill.engine.model import Model
from bitmill.engine.speculative.draft_model import DraftModel
from bitmill.graph.weights import Weights

ANSWER = 256
TURN = 16  # Tokens.
CODE = inspect.getsource(textwrap.dedent).split('"""')[2].strip("\n")
INDENTED = inspect.getsource(argparse.HelpFormatter.add_argument) + inspect.getsource(argparse.HelpFormatter._fill_text)
RENAME = "```python\n{}```\nRewrite this code with `{}` renamed to `{}`. Give only the code."
NEW_CODE = [
    "Write a Python function that merges two sorted lists, and one that does a binary search. Give only the code.",
    "Write a Python class for an LRU cache with get and put methods. Give only the code.",
    "Write a JavaScript function that fetches JSON from a URL and retries three times. Give only the code.",
]
PROSE = [
    "Write a long story about a lighthouse keeper.",
    "Explain at length why the seasons change.",
    "Write an essay on the rise of the railways.",
]
EDITS = [RENAME.format(f"def dedent(text):\n{CODE}\n", "margin", "edge"), RENAME.format(INDENTED, "action", "option")]
QUOTE = [
    {"role": "user", "content": f"{PASSAGE}\n\nQuote this passage word for word."},
    {"role": "assistant", "content": PASSAGE.partition(" Every")[0]},
]


def hopeless(draft):
    """Returns a draft that costs as much and is never right, since its layers have each other's matrices."""
    decoder = draft.decoder
    weights = Weights()
    weights.update(decoder.weights)
    for kind in ("up", "o"):
        names = [name for name in weights.matrices if name.endswith(f".{kind}")]
        weights.matrices |= dict(zip(names, [weights.matrices[name] for name in reversed(names)], strict=True))
    return DraftModel(Decoder(decoder.graph, weights))


def compare(model, draft, prompts, beside=None, **settings):
    models = [Model(replace(model.loaded, draft=draft)), fresh(Model(replace(model.loaded, draft=None)), draft=beside)]
    seconds = np.zeros(2)
    answers = []
    for prompt in prompts:
        requests = [request_for(each, prompt, settings | {"max_tokens": ANSWER, "seed": 0}) for each in models]
        for each, request in zip(models, requests, strict=True):
            each.engine.add_requests(each.loaded, [request])
        for turn, stop in enumerate(range(1, ANSWER + TURN, TURN)):
            for which in (turn % 2, 1 - turn % 2):
                start = time.perf_counter()
                models[which].engine.run_until(lambda r=requests[which], n=stop: r.is_done or r.answer_length >= n)
                seconds[which] += (time.perf_counter() - start) * (stop > 1)
        assert requests[0].tokens == requests[1].tokens
        answers.append(requests[0])
    ours, plain = sum(each.answer_length - 1 for each in answers) / seconds
    accepted, drafted = np.sum([(each.accepted_tokens, each.drafted_tokens) for each in answers], axis=0)
    return {
        "Tokens/s": f"{ours:.0f}",
        "Without": f"{plain:.0f}",
        "Speed-up": f"{ours / plain:.2f}x",
        "Accepted": f"{accepted} of {drafted}",
    }


def rows(name, draft_name):
    model = bitmill.load(name, draft=draft_name)
    drafts = {Path(draft_name).name: model.loaded.draft, "Hopeless": hopeless(model.loaded.draft), "The prompt": None}
    good, bad, lookup = drafts
    for draft, task, prompts, settings in (
        (good, "New code", NEW_CODE, {"temperature": 0}),
        (good, "Prose", PROSE, {"temperature": 0}),
        (good, "Prose, at a temperature of 0.8", PROSE, {"temperature": 0.8}),
        (bad, "Prose, beside prompt lookup alone", PROSE, {"temperature": 0.8, "beside": "auto"}),
        (lookup, "Editing code", EDITS, {"temperature": 0}),
        (lookup, "Quoting", [QUOTE], {"temperature": 0, "stop": ["\n\n"]}),
        (lookup, "Prose", PROSE, {"temperature": 0}),
    ):
        yield {"Model": Path(name).name, "Draft": draft, "Answer": task} | compare(
            model, drafts[draft], prompts, **settings
        )


def main():
    parser = report.parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("draft")
    arguments = parser.parse_args()
    bitmill.set_num_threads(THREADS)
    report.deliver("speculative", rows(arguments.model, arguments.draft), "llvmlite", arguments.write)


if __name__ == "__main__":
    main()
