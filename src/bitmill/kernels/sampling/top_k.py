"""Finds the k likeliest tokens in one pass, with no sorting."""

from bitmill.kernels.vectors import each_vector
from bitmill.simd.builder import Builder
from bitmill.simd.types import I32
from bitmill.simd.values import Value

LOWEST = -3e38
_STRIDE = 32


def list_contenders(
    b: Builder, logits: Value, count: Value, k: Value, heap: Value, contenders: Value, tokens: Value
) -> Value:
    """Lists each token that is among the k likeliest so far, as few are. Returns how many.

    The heap holds those k logits, with the least on top.
    """
    listed = b.variable(0)
    with b.loop(0, k) as i:
        heap[i] = LOWEST
    for first, lanes in each_vector(b, count, _STRIDE):
        with b.when((logits + first).load(lanes).fold(Value.max) >= heap[0]), b.loop(first, first + lanes) as i:
            with b.when(logits[i] >= heap[0]):
                _replace_top(b, heap, k, logits[i])
                contenders[listed.value] = logits[i]
                tokens[listed.value] = i.to(I32)
                listed.value += 1
    return listed.value


def _replace_top(b: Builder, heap: Value, size: Value, new: Value) -> None:
    hole = b.variable(0)
    with b.forever() as sinking:
        left = hole.value * 2 + 1
        sinking.leave_if(left >= size)
        right = (left + 1).min(size - 1)
        child = (heap[right] < heap[left]).select(right, left)
        sinking.leave_if(heap[child] >= new)
        heap[hole.value] = heap[child]
        hole.value = child
    heap[hole.value] = new
