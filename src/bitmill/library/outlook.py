"""What to expect of a model on this machine, without loading it."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from bitmill.checkpoints import recipe
from bitmill.checkpoints.checkpoint import Checkpoint, layer_of
from bitmill.graph.operations import Experts, HeadLinear, Linear
from bitmill.kernels.matmul import arena
from bitmill.measure.timing import Contenders, interleave
from bitmill.ops import linear
from bitmill.quant.quantized import Quantized

_SIDE = 2048  # Of the matrices that are timed.
_STREAMED = 128  # So many of them are larger than a cache.
_PROMPT_ROWS = 128
# A whole model's speed, over that of those matrices alone. It has other work too, but no calls from Python.
_SHARES = (0.6, 1.2)


@dataclass(frozen=True)
class Work:
    """In weights."""

    total: int
    layers: int  # That one token passes through.
    head: int

    @staticmethod
    def of(source: Checkpoint) -> "Work":
        graph = source.graph()
        shapes: dict[tuple[str, int | None, int | None], tuple[int, ...]] = {}

        def shape_of(name: str, operation: Linear | HeadLinear | Experts) -> tuple[int, ...]:
            """Reading can mean decoding, so one matrix of each kind stands for all."""
            kind = (
                name.removeprefix(layer_of(name)) or name,
                operation.inputs[0].width.columns,
                operation.output.width.columns,
            )
            if kind not in shapes:
                tensor = source.tensors[name]()
                shapes[kind] = (len(tensor), *tensor[0].shape) if isinstance(tensor, list) else tensor.shape
            return shapes[kind]

        table = graph.vocabulary * graph.embedding.output.columns
        total = table * (1 if graph.is_tied or not graph.head else 2)
        active = 0
        for operation in graph.operations:
            if isinstance(operation, Linear | HeadLinear) and operation is not graph.head:
                total += (count := math.prod(shape_of(operation.weights, operation)))
                active += count
            elif isinstance(operation, Experts):
                for experts, *shape in (shape_of(name, operation) for name in operation.projections):
                    total += experts * math.prod(shape)
                    active += operation.routing.k * math.prod(shape)
        return Work(total, active, table if graph.head else 0)


@dataclass(frozen=True)
class Outlook:
    weights: int
    active_weights: int
    nbytes: int  # In memory, as it runs by default.
    # The least and the most tokens a second.
    prompt_speed: tuple[float, float]
    answer_speed: tuple[float, float]

    @staticmethod
    def of(source: Checkpoint) -> "Outlook":
        """An answer is as fast as memory gives the weights, and a prompt as fast as they are multiplied."""
        work = Work.of(source)
        nbytes = recipe.estimated_bytes(source, None if source.predicts else recipe.ENCODER_BITS)
        active = work.layers + work.head
        bytes_per_second, products_per_second = _rates()
        answer = bytes_per_second / (active * nbytes / work.total)
        prompt = products_per_second / work.layers
        (low, high) = _SHARES
        return Outlook(work.total, active, nbytes, (prompt * low, prompt * high), (answer * low, answer * high))


def _rates() -> tuple[float, float]:
    random = np.random.default_rng(0)
    codes = random.integers(0, 16, (_SIDE, _SIDE), np.uint8)
    weights = Quantized.from_codes(codes, np.ones((_SIDE, _SIDE // 32), np.float16), bits=4, block_size=32)
    with arena.together():
        layers = [linear.Linear(weights) for _ in range(_STREAMED)]
    x = random.standard_normal((_PROMPT_ROWS, _SIDE), np.float32)
    runs: Contenders = {"answer": lambda: [layer(x[:1]) for layer in layers], "prompt": partial(layers[0], x)}
    seconds = interleave(runs, rounds=5)
    return sum(layer.nbytes for layer in layers) / seconds["answer"], _PROMPT_ROWS * _SIDE**2 / seconds["prompt"]
