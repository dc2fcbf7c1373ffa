"""On several NUMA nodes, keeps each node's tiles of the weights in that node's own memory.

A node's threads multiply its part of every matrix, and its part of every mixture's experts: see `matmul/shares.py`.
Linux gives a page to the node that first writes it, so a thread on each node copies that node's part.
"""

import contextlib
import mmap
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from bitmill.graph.weights import Weights
from bitmill.kernels.matmul.packed import Packed
from bitmill.runtime.topology import running_on

_MIN_BYTES_FOR_HUGE_PAGES = 4 << 20  # Of one node's part. A huge page that lies across two parts goes to one node.

_Copy = tuple[NDArray[np.uint8], NDArray[np.uint8]]  # To, and from.


def place_on_nodes(weights: Weights, nodes: Sequence[Collection[int]]) -> None:
    """Replaces the matrices and the experts with copies. `nodes` has each node's CPUs."""
    copies: list[list[_Copy]] = [[] for _ in nodes]
    weights.matrices = {name: _planned([matrix], copies)[0] for name, matrix in weights.matrices.items()}
    for name, mixture in weights.mixtures.items():
        gate, up, down = (_planned(stacks, copies) for stacks in (mixture.gate, mixture.up, mixture.down))
        weights.mixtures[name] = replace(mixture, gate=gate, up=up, down=down)
    with ThreadPoolExecutor(len(nodes)) as threads:
        list(threads.map(_copy_on, nodes, copies))


def _planned(stacks: Sequence[Packed], copies: list[list[_Copy]]) -> list[Packed]:
    """Returns the stacks with empty arrays, and lists what each node must copy. Tiles count through all of them."""
    total = sum(map(len, stacks))
    planned = []
    earlier = 0
    for stack in stacks:
        arrays = (stack.codes, *stack.block_parameters)
        empty = [_untouched(array, len(copies)) for array in arrays]
        tiles = stack.codes.shape[1]
        bounds = [total * tiles * node // len(copies) for node in range(len(copies) + 1)]
        for matrix in range(len(stack)):
            own = [max(bound - (earlier + matrix) * tiles, 0) for bound in bounds]
            for listed, first, stop in zip(copies, own, own[1:], strict=False):
                pairs = zip(empty, arrays, strict=True) if first < min(stop, tiles) else ()
                listed += [(new[matrix, first:stop], old[matrix, first:stop]) for new, old in pairs]
        planned.append(replace(stack, codes=empty[0], block_parameters=tuple(empty[1:])))
        earlier += len(stack)
    return planned


def _untouched(like: NDArray[np.uint8], nodes: int) -> NDArray[np.uint8]:
    pages = mmap.mmap(-1, like.nbytes, access=mmap.ACCESS_COPY)
    if like.nbytes >= nodes * _MIN_BYTES_FOR_HUGE_PAGES:
        with contextlib.suppress(OSError, AttributeError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8).reshape(like.shape)


def _copy_on(cpus: Collection[int], copies: list[_Copy]) -> None:
    with running_on(cpus):
        for new, old in copies:
            new[...] = old
