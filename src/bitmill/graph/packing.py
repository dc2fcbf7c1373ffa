"""Packs a graph's weights, a few layers at once, so that reading, rounding and compiling overlap."""

from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from bitmill.base.progress import Progress, silently
from bitmill.graph.lowering import Lowering
from bitmill.graph.operations import Operation
from bitmill.graph.recording import Graph
from bitmill.graph.tensors import LazyTensors
from bitmill.graph.weights import Weights
from bitmill.kernels.matmul import arena
from bitmill.kernels.matmul.packed import Packed
from bitmill.runtime.pool import get_num_threads

MAX_LOADERS = 4  # Each holds a tensor in floats.


@dataclass(frozen=True)
class Packing:
    graph: Graph
    tensors: LazyTensors
    kernel: str = "auto"
    progress: Progress = silently
    kv_bits: int = 16
    loaders: int = MAX_LOADERS
    shared: Mapping[str, Packed] = field(default_factory=dict)  # Matrices that are packed already, and are left out.
    compiles: bool = True

    def whole(self) -> Weights:
        weights = Weights()
        for part in self.parts():
            weights.update(part)
        return weights

    def parts(self) -> Iterator[Weights]:
        """Yields the weights outside the layers, and then each layer's. Only `loaders` parts are in the making."""
        embedding, *layers, output = self.graph.stages
        waiting = deque([[embedding, output], *([layer] for layer in layers)])  # The head may be the embedding.
        total = len(waiting)
        count = min(get_num_threads(), self.loaders)
        started: deque[Future[Weights]] = deque()
        with ThreadPoolExecutor(count) as threads:
            for done in range(1, total + 1):
                while waiting and len(started) < count:
                    started.append(threads.submit(self._pack, waiting.popleft()))
                yield started.popleft().result()
                self.progress("Loading", done, total)

    def _pack(self, stages: list[list[Operation]]) -> Weights:
        weights = Weights()
        weights.matrices |= self.shared
        for stage in stages:
            with arena.together():
                weights.load(self.graph, stage, self.tensors, self.kernel)
            if self.compiles:
                Lowering(self.graph, self.kv_bits).stage(stage, weights)
        weights.matrices = {name: each for name, each in weights.matrices.items() if name not in self.shared}
        return weights
