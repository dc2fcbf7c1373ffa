"""Chooses the blocks of positions that a query may see, as Qwen4 does.

    score[block] = sum over heads of  relu(q[head] . key[block])

The best whole blocks are visible, and so is the unfinished one. Of equal scores, the earlier block's wins.
A page holds its blocks' keys as floats, [dimension][block], so a lane is a block.
"""

import math
from dataclasses import dataclass

from bitmill.kernels.attention.pages import PAGE, Paged
from bitmill.kernels.tokens import TokensCall
from bitmill.runtime.calls import RowsOf, each_row, parallel_rows
from bitmill.runtime.places import Place
from bitmill.runtime.step import Step
from bitmill.simd import jit
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field
from bitmill.simd.types import F32, I32, I64
from bitmill.simd.values import Value

BLOCKS = (2, 4, 8, 16)
_ROWS_AT_ONCE = 64  # Each has a score for every block of the context.
_HEADS_AT_ONCE = 4


@dataclass(frozen=True)
class Index:
    heads: int
    size: int
    block: int  # Positions.
    kept: int  # Blocks.

    @property
    def page_bytes(self) -> int:
        return -(-self.size // 4) * 4 * PAGE // self.block * F32.nbytes


class _Call(TokensCall):
    q = RowsOf(F32)
    k = RowsOf(F32)  # In a block's last row, the block's key.
    visible = RowsOf(I64)


class _Settings(Paged):
    heads = Field()
    head_size = Field()
    kept = Field()
    max_blocks = Field()


def step(index: Index, layer: int, layers: int, tokens: Place, q: Place, k: Place, visible: Place) -> Step:
    """`visible` gets a word for each page, and must have one for each page of the context."""
    assert (q.width, k.width) == (index.heads * index.size, index.size)
    max_blocks = visible.width * PAGE // index.block
    settings = _Settings.fill(
        layer=layer, layers=layers, heads=index.heads, head_size=index.size, kept=index.kept, max_blocks=max_blocks
    )
    return Step(
        jit.native(select, index.block, math.gcd(index.heads, _HEADS_AT_ONCE)),
        settings,
        _Call.bind(tokens=tokens, q=q, k=k, visible=visible),
        fixed_scratch=_ROWS_AT_ONCE * max_blocks * F32.nbytes,
    )


def select(b: Builder, block: int, heads_at_once: int) -> None:
    lanes = PAGE // block

    def append(b: Builder, call: _Call, row: Value) -> None:
        job = _Settings(call.settings)
        token = call.token(row)
        keys = job.page(token, token.position // PAGE).view(F32) + token.position % PAGE // block
        with b.when((token.position % block).eq(block - 1)), b.loop(0, job.head_size) as i:
            keys[i * lanes] = call.k[row][i]

    call = _Call.parameter(b)
    job = _Settings(call.settings)
    each_row(b, call, call.rows, job.head_size, append)
    with b.loop(0, call.rows, _ROWS_AT_ONCE) as first:
        rows = (call.rows - first).min(_ROWS_AT_ONCE)
        pages = b.variable(0)
        with b.loop(first, first + rows) as row:
            whole = (call.token(row).position + 1) // block
            pages.value = pages.value.max((whole > job.kept).select(whole.ceil_div(lanes), 0))
        work = job.heads * job.head_size * 4
        with parallel_rows(b, call, pages.value * rows, work, first, rows) as (task, own, index, (start, count)):
            _score_page(task, own, start + index % count, index // count, lanes, heads_at_once)
        with parallel_rows(b, call, rows, pages.value * PAGE, first) as (task, own, index, (start,)):
            _choose(task, own, start + index, block)


def _scores(call: _Call, row: Value) -> Value:
    """Gives the scores as integers, since floats that are not negative sort as their bits do."""
    return call.scratch.view(I32) + row % _ROWS_AT_ONCE * _Settings(call.settings).max_blocks


def _score_page(b: Builder, call: _Call, row: Value, page: Value, lanes: int, heads_at_once: int) -> None:
    job = _Settings(call.settings)
    token = call.token(row)
    size = job.head_size
    zeros = b.constant(F32[lanes], 0)
    with b.when(page * PAGE <= token.position):
        keys = job.page(token, page).view(F32)
        total = b.variable(zeros)
        with b.loop(0, job.heads, heads_at_once) as first:
            queries = [call.q[row] + (first + head) * size for head in range(heads_at_once)]
            products = [b.variable(zeros) for _ in queries]
            with b.loop(0, size) as i:
                for query, product in zip(queries, products, strict=True):
                    product.value = b.target.fma((keys + i * lanes).load(lanes), query[i], product.value)
            for product in products:
                total.value += product.value.max(0)
        _scores(call, row)[page * lanes] = abs(total.value).view(I32)


def _choose(b: Builder, call: _Call, row: Value, block: int) -> None:
    kept = _Settings(call.settings).kept
    position = call.token(row).position
    whole = (position + 1) // block
    scores = _scores(call, row)
    visible = call.visible[row]
    with b.loop(0, position // PAGE + 1) as page:
        visible[page] = -1

    def count(minimum: Value) -> Value:
        found = b.variable(0)
        with b.loop(0, whole) as each:
            found.value += (scores[each].to(I64) >= minimum).select(1, 0)
        return found.value

    with b.when(whole > kept):
        cutoff = b.variable(0)  # The lowest score that is kept, found a bit at a time.
        with b.loop(0, 31) as bit:
            higher = cutoff.value | bit.like(1 << 30) >> bit
            cutoff.value = (count(higher) >= kept).select(higher, cutoff.value)
        ties = b.variable(kept - count(cutoff.value + 1))
        with b.loop(0, whole) as each:
            score = scores[each].to(I64)
            ties.value -= score.eq(cutoff.value).select(1, 0)
            with b.when((score < cutoff.value) | (score.eq(cutoff.value) & (ties.value < 0))):
                visible[each * block // PAGE] ^= each.like((1 << block) - 1) << each * block % PAGE
