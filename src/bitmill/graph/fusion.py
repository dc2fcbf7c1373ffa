"""Fuses row-wise steps into their neighbours, so that they need no job of their own and no thread waits for them.

A step that works on some columns of a matrix's output joins that matrix's epilogue: a GLU, a head's norm, RoPE,
the KV append. Any other joins the prologue of the next matrix, or else runs with its row-wise neighbours.
The arithmetic stays as it is, so no bit changes.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from bitmill.runtime.places import Place, as_columns, overlap
from bitmill.runtime.plan import MAX_OPERANDS
from bitmill.runtime.rowwise import alone, is_row_wise
from bitmill.runtime.step import Epilogue, RowStep, Step

_MAX_UNIT = 512  # Columns. A norm over more is no head's, and needs whole rows.
_MAX_CHAINED = MAX_OPERANDS // 3  # Operands of a prologue, and those of all epilogues.


def fuse(steps: Iterable[Step]) -> list[Step]:
    fused: list[Step] = []
    waiting: list[RowStep] = []
    for step in steps:
        if is_row_wise(step):
            waiting += step.row_steps
            continue
        prologues = _after(fused, waiting)
        own = prologues.pop() if prologues and step.prologue is not None else None
        fused += [*(alone(*each) for each in prologues), replace(step, prologue=own) if own else step]
        waiting = []
    prologues = _after(fused, waiting)
    return [*fused, *(alone(*each) for each in prologues)]


def _after(fused: list[Step], steps: list[RowStep]) -> list[list[RowStep]]:
    """Fuses the first of these into the last step so far. Returns the others, in chains of a bounded size."""
    hosts = fused[-1:]
    while hosts and len(hosts) <= len(steps) and (longer := _with_epilogue(hosts[-1], steps[len(hosts) - 1])):
        hosts.append(longer)
    count = max(len(hosts) - 1, 0)
    # A mere sum costs less in the prologue that must fetch its columns anyway, than it does to move them between cores.
    while 0 < count < len(steps) and steps[count - 1].cost < steps[count - 1].by_column[0].width:
        count -= 1
    fused[-1:] = hosts[count : count + 1]
    chains: list[list[RowStep]] = []
    for step in steps[count:]:
        if not chains or _operands([*chains[-1], step]) > _MAX_CHAINED:
            chains.append([])
        chains[-1].append(step)
    return chains


def _operands(steps: Iterable[RowStep]) -> int:
    return sum(len(step.operands) for step in steps)


def _with_epilogue(host: Step, new: RowStep) -> Step | None:
    """Returns the host with one more step in an epilogue, if tasks can run that while others still multiply."""
    epilogues = host.epilogues
    involved = [index for index, epilogue in enumerate(epilogues) if _clashes(epilogue, new)]
    if not new.by_column or not involved or involved[-1] - involved[0] >= len(involved):  # Only neighbours can merge.
        return None
    first = involved[0]
    stop = involved[-1] + 1
    outputs = [place for epilogue in epilogues[first:stop] for place in epilogue.outputs]
    earlier = Epilogue(outputs, [step for epilogue in epilogues[first:stop] for step in epilogue.steps])
    merged = Epilogue(outputs, [*earlier.steps, new])
    has_room = _operands([new, *(step for each in epilogues for step in each.steps)]) <= _MAX_CHAINED
    if not has_room or math.lcm(*(step.unit for step in merged.steps)) > _MAX_UNIT or not _shares_columns(earlier, new):
        return None
    streamed = host.streamed
    if streamed and first == 0:  # A thread now starts on its share of the first matrix alone.
        streamed = (streamed[0], streamed[1] * len(epilogues[0].outputs) // len(outputs))
    return replace(host, epilogues=[*epilogues[:first], merged, *epilogues[stop:]], streamed=streamed)


def _clashes(epilogue: Epilogue, new: RowStep) -> bool:
    """Whether one of the two writes what the other uses."""
    return _any_overlap(_written(epilogue), new.operands) or _any_overlap(_used(epilogue), new.outputs)


def _shares_columns(epilogue: Epilogue, new: RowStep) -> bool:
    """Whether each column of the new step depends only on the same column of the epilogue, and the other way round."""
    own = [*epilogue.outputs, *(place for step in epilogue.steps for place in step.by_column)]
    if len({place.width for place in (*own, *new.by_column)}) > 1:
        return False
    if any(overlap(one, other) and as_columns(one) != as_columns(other) for one in own for other in new.by_column):
        return False
    read_whole = [place for step in (*epilogue.steps, new) for place in step.operands if place not in step.by_column]
    return not _any_overlap(read_whole, [*_written(epilogue), *new.outputs])


def _written(epilogue: Epilogue) -> list[Place]:
    return [*epilogue.outputs, *(place for step in epilogue.steps for place in step.outputs)]


def _used(epilogue: Epilogue) -> list[Place]:
    return [*epilogue.outputs, *(place for step in epilogue.steps for place in step.operands)]


def _any_overlap(places: Sequence[Place], others: Sequence[Place]) -> bool:
    return any(overlap(one, other) for one in places for other in others)
