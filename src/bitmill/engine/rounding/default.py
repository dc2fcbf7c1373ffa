"""A float checkpoint at a width. Its bytes depend on neither the CPU nor the threads."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill.base.config import Config
from bitmill.base.progress import Progress, silently
from bitmill.checkpoints import recipe
from bitmill.checkpoints.checkpoint import Checkpoint
from bitmill.engine.rounding.guides import Guides
from bitmill.engine.rounding.sampled_inputs import sample_ids, sampled_stages
from bitmill.engine.rounding.widths import widths_of
from bitmill.graph import operations as ops
from bitmill.graph.recording import Graph
from bitmill.graph.tensors import LazyTensors, Loaded
from bitmill.ops.guided import quantize_guided
from bitmill.ops.quantize import quantize
from bitmill.quant.floats import Floats
from bitmill.text.processor import TextProcessor
from bitmill.text.templates.chat_template import OPENING_MESSAGES

_GUIDED_BITS = range(2, 7)  # Wider codes lose next to nothing as it is.
_PROBED_ROWS = 16
_ON_GRID = 0.03  # Rounding to 4 bits changes ordinary weights by about 0.08 of their size.


def at_width(
    source: Checkpoint, bits: int | str | None, progress: Progress = silently, processor: TextProcessor | None = None
) -> Checkpoint:
    """Runs the model on the sample text now, where that helps. Each tensor is then rounded when it is read."""
    width = bits or recipe.DEFAULT_BITS
    if source.is_quantized or width == recipe.UNQUANTIZED:
        return source
    plain = recipe.quantized(source, width)
    graph = source.graph()
    if isinstance(width, str) or not (sampled := _sampled(source, graph, int(width), progress, processor)):
        return plain
    guides, shapes = sampled
    widths = widths_of(graph, shapes, guides.costs, int(width))

    def read(name: str) -> Loaded:
        guide = guides.of(name)
        if name not in widths:
            return _rescaled(guides, name, plain.tensors[name])
        if not guide:
            return plain.tensors[name]()
        with recipe.blaming(source.source, name):
            return quantize_guided(np.asarray(source.tensors[name]()), guide, *widths[name])

    return replace(plain, tensors={name: partial(read, name) for name in plain.tensors})


def rescaled(source: Checkpoint, bits: int, progress: Progress = silently) -> Checkpoint:
    """The same float model, with the column factors that make it round better on any grid."""
    if not (sampled := _sampled(source, source.graph(), bits, progress, None)):
        return source
    tensors: LazyTensors = {name: partial(_rescaled, sampled[0], name, read) for name, read in source.tensors.items()}
    return replace(source, tensors=tensors)


def _sampled(
    source: Checkpoint, graph: Graph, bits: int, progress: Progress, processor: TextProcessor | None
) -> tuple[Guides, dict[str, tuple[int, ...]]] | None:
    """Returns the guides and the matrices' shapes, or None for a model that is best rounded to nearest."""
    if bits not in _GUIDED_BITS or not graph.predicts or _was_trained_on_a_grid(source, graph):
        return None
    if not processor or OPENING_MESSAGES in source.text.tokenizer_config:
        processor = _without_opening_messages(source)
    texts = sample_ids(processor, graph)
    guides = Guides(graph)
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(graph.roles, (graph.vocabulary, graph.hidden_size))
    for done, stage in enumerate(sampled_stages(source, graph, texts), 1):
        if not all(
            np.isfinite(np.square(each.max()) + np.square(each.min()))
            for each in (stage.stream, *stage.inputs.values())
        ):
            return None  # Running it will say what is wrong.
        guides.add(stage)
        shapes |= stage.shapes
        progress("Sampling", done, len(graph.stages))
        del stage  # Before the next is read.
    return guides, shapes


def _without_opening_messages(source: Checkpoint) -> TextProcessor:
    """An Ollama model's system message would crowd out the sample, and is no reason for other weights."""
    stated = source.text.tokenizer_config
    settings = Config(stated.source, {**stated.entries, OPENING_MESSAGES: []}, lenient=True)
    return TextProcessor(replace(source.text, tokenizer_config=settings), source.config)


def _was_trained_on_a_grid(source: Checkpoint, graph: Graph) -> bool:
    """Ternary models, and those trained for 4 bits, round almost exactly. Any factor would spoil that."""
    *_, last = (each for each in graph.layer_stages[0] if isinstance(each, ops.MatMul | ops.Experts))
    matrix = np.asarray(source.tensors[last.projections[-1] if isinstance(last, ops.Experts) else last.weights]())
    if matrix.ndim < 2 or not matrix.size or matrix.dtype.kind in "iub":
        return True  # Loading it will say what is wrong.
    rows = matrix[(0,) * (matrix.ndim - 2)][:_PROBED_ROWS].astype(np.float32)
    if not np.isfinite(rows).all():
        return True
    errors = quantize(rows, bits=recipe.DEFAULT_BITS, symmetric=True).dequantize() - rows
    return bool(np.square(errors, dtype=float).sum() <= _ON_GRID**2 * np.square(rows, dtype=float).sum())


def _rescaled(guides: Guides, name: str, read: Callable[[], Loaded]) -> Loaded:
    tensor = read()
    if not isinstance(tensor, np.ndarray):
        return tensor
    found: NDArray[Any] = tensor
    if guide := guides.of(name):
        found = found.astype(np.float32) * guide.column_factors[..., None, :]
    if (factors := guides.row_factors.get(name)) is not None:
        found = found.astype(np.float32) * factors.reshape(factors.shape + (1,) * (found.ndim - factors.ndim))
    return _as_narrow_as(tensor, found) if guide and tensor.dtype == np.float32 else found


def _as_narrow_as(original: Floats, changed: Floats) -> Floats:
    """A router that bfloat16 held whole stays in that, since every token reads it."""
    if (np.ascontiguousarray(original).view(np.uint32) & 0xFFFF).any():
        return changed
    rounded: Floats = ((changed.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)
    return rounded
