"""Runs a float model on the sample text, a layer at a time, and shows what each of its matrices is given.

All of it runs on the `float` kernel, whose bits do not depend on the CPU or the threads.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from bitmill.checkpoints.checkpoint import Checkpoint
from bitmill.engine.batch import Batch, ModelCache, ScheduledTokens
from bitmill.engine.rounding import sample_text
from bitmill.graph import operations as ops
from bitmill.graph.lowering import Lowering
from bitmill.graph.operations import Operation, Rows
from bitmill.graph.recording import Graph
from bitmill.graph.steps import router_of
from bitmill.graph.tensors import LazyTensors, Loaded
from bitmill.graph.weights import Weights
from bitmill.kernels.matmul import linear
from bitmill.kernels.rowwise.elementwise import activate_step, glu_step
from bitmill.quant.floats import Floats
from bitmill.runtime.places import Argument, Buffer, split
from bitmill.runtime.plan import Plan
from bitmill.text.processor import TextProcessor
from bitmill.text.templates.template_worker import ANY_DAY

_LONGEST_TEXT = 144  # Tokens.
_COLUMNS_PER_TOKEN = 4  # Of one text. A narrow model has few inputs to learn about.
_FIRST_TOKENS = 64
_SAMPLED_ROWS = 64


@dataclass(frozen=True)
class SampledStage:
    operations: list[Operation]
    weights: Weights  # In floats.
    inputs: dict[Rows, Floats]  # Of its matrices and mixtures, with a row for each token.
    column_squares: dict[str, Floats]  # Of some rows of each matrix, or of each expert's.
    shapes: dict[str, tuple[int, ...]]
    stream: Floats  # After the stage.


def sampled_stages(source: Checkpoint, graph: Graph, texts: list[list[int]]) -> Iterator[SampledStage]:
    """Yields each layer, and then the output's stage up to the head. It holds one at a time."""
    lowering = Lowering(graph)
    cache = ModelCache(lowering, Weights().load(graph, lowering.look_ups, source.tensors, "float"))
    batch = Batch(cache, [ScheduledTokens(cache.sequence(), ids) for ids in texts])
    hidden = np.zeros((batch.rows, lowering.hidden.width), np.float32)
    embedding, *others = graph.stages[0]
    assert isinstance(embedding, ops.Embed)
    table = np.asarray(source.tensors[embedding.table]())
    if table.shape != (graph.vocabulary, graph.hidden_size):
        Weights().load(graph, [embedding], source.tensors, "float")  # Refuses it by name.
    stream = hidden[:, : graph.hidden_size]
    embedded = table[list(chain(*texts))].astype(np.float32) * np.float32(embedding.scale)
    del table
    given = ops.Concat((Rows(graph, embedding.output.width),), embedding.output, 1)  # It stands in for the look-up.
    for stage in ([given, *others], *graph.stages[1:]):
        run = stage[: stage.index(graph.head)] if graph.head in stage else stage
        squares: dict[str, Floats] = {}
        shapes: dict[str, tuple[int, ...]] = {}
        noting: LazyTensors = {name: partial(_read, source, name, squares, shapes) for name in graph.roles}
        weights = Weights().load(graph, run, source.tensors | noting, "float")
        wanted = dict.fromkeys(x for each in stage if isinstance(each, ops.MatMul | ops.Experts) for x in each.inputs)
        copies = {x: ops.Concat((x,), Rows(graph, x.width), 1) for x in wanted}
        places = {copy.output: Argument(copy.output.columns) for copy in copies.values()}
        places[given.inputs[0]] = Argument(graph.hidden_size)
        inputs = {x: np.empty((batch.rows, x.columns), np.float32) for x in copies}
        if steps := lowering.steps(_with_copies(run, stage, copies), weights, lowering.between_stages | places):
            plan = lowering.plan(steps, lowering.hidden, *places.values())
            plan(batch.rows, batch.tokens, batch.given, hidden, *inputs.values(), embedded)
        yield SampledStage(stage, weights, inputs, squares, shapes, stream.copy())
        del weights, inputs


def _read(source: Checkpoint, name: str, squares: dict[str, Floats], shapes: dict[str, tuple[int, ...]]) -> Loaded:
    tensor = source.tensors[name]()
    if isinstance(tensor, np.ndarray) and tensor.ndim > 1:
        shapes[name] = tensor.shape
        rows = tensor[..., :: max(tensor.shape[-2] // _SAMPLED_ROWS, 1), :].astype(np.float32)
        squares[name] = np.square(rows).mean(axis=-2) * tensor.shape[-2]
    return tensor


def _with_copies(run: list[Operation], stage: list[Operation], copies: dict[Rows, ops.Concat]) -> list[Operation]:
    """Each value is copied just before the first matrix that reads it, since its buffer is soon used again."""
    waiting = dict(copies)
    operations: list[Operation] = []
    for operation in stage[: len(run) + 1]:
        if isinstance(operation, ops.MatMul | ops.Experts):
            operations += [waiting.pop(x) for x in operation.inputs if x in waiting]
        operations += [operation] if operation in run else []
    return operations


def inner_squares(mixture: ops.Experts, stage: SampledStage, emphasis: Floats) -> Floats:
    """[expert][neuron]: the sum of squares of what each expert's last matrix is given, as its routing weighs that."""
    packed = stage.weights.mixtures[mixture.stem]
    x, logits = (stage.inputs[rows] for rows in mixture.inputs)
    chosen, gains = router_of(mixture, packed.experts, stage.weights.vectors)(logits)
    neurons = packed.up[0].outputs
    given, projected, inner = Argument(x.shape[1]), Buffer(neurons * (1 + mixture.is_gated)), Argument(neurons)
    if mixture.is_gated:
        gate, up = split(projected, [neurons] * 2)
        activating = glu_step(mixture.activation, gate, up, inner)
    else:
        activating = activate_step(mixture.activation.name, 1, 1, projected, inner)
    squares = np.zeros((packed.experts, neurons), np.float32)
    for expert in np.unique(chosen).tolist():
        tokens, places = np.nonzero(chosen == expert)
        matrices = [stack.matrix(expert) for stack in (*packed.gate, *packed.up)]
        found = np.empty((len(tokens), neurons), np.float32)
        Plan([linear.step(matrices, given, projected), activating], given, inner)(len(tokens), x[tokens], found)
        weights = np.square(gains[tokens, places]) * emphasis[tokens]
        squares[expert] = (np.square(found) * weights[:, None]).sum(axis=0)
    return squares


def sample_ids(processor: TextProcessor, graph: Graph) -> list[list[int]]:
    """A model makes its first token a sink for attention, by a path that later tokens never take.

    So, unless that token is always the same, some likely ones are added, each as a text of its own.
    """
    tokenizer = processor.tokenizer
    texts = [tokenizer.encode(text, add_start=True) for text in sample_text.TEXTS]
    for question, answer in sample_text.CHATS:
        texts.append(tokenizer.encode(f"{question}\n{answer}", add_start=True))
        chat = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        with contextlib.suppress(ValueError):
            texts[-1] = processor.template.prompt(chat, graph.context, None, ANY_DAY)[0] or texts[-1]
    length = min(_LONGEST_TEXT, graph.context, max(graph.hidden_size // _COLUMNS_PER_TOKEN, 1))
    texts = [[id % graph.vocabulary for id in ids[:length]] for ids in texts if ids]
    common = Counter(chain(*texts)).most_common(0 if tokenizer.start else min(_FIRST_TOKENS, length // 2))
    return texts + [[id] for id, _ in common]
