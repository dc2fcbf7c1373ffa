"""Finds in a model's graph the form that calibration works on. Each layer must be a run of

hidden += scale * writer(between(readers(norm(hidden))))
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bitmill.graph.operations import Add, Attention, Experts, Linear, Operation, RmsNorm, Rows
from bitmill.graph.recording import Graph


@dataclass(frozen=True)
class Residual:
    norm: RmsNorm
    readers: list[Linear]  # Of a mixture, only its router.
    between: list[Operation]
    writer: Linear | Experts
    scale: float

    @property
    def attention(self) -> Attention | None:
        return next((operation for operation in self.between if isinstance(operation, Attention)), None)

    def maker_of(self, rows: Rows) -> Operation | None:
        """The operation that gives these rows, if no more than one reads them."""
        operations = [*self.readers, *self.between, self.writer]
        if sum(operation.inputs.count(rows) for operation in operations) > 1:
            return None
        return next((operation for operation in operations if operation.output is rows), None)


def residuals(graph: Graph, layer: Sequence[Operation]) -> Iterator[Residual]:
    pending: list[Operation] = []
    for operation in layer:
        if isinstance(operation, Add):
            yield _residual(graph, pending, operation)
            pending = []
        else:
            pending.append(operation)
    if pending:
        raise graph.refuse("a layer of this architecture does not end in the residual stream. Do not calibrate it.")


def _residual(graph: Graph, operations: list[Operation], add: Add) -> Residual:
    stream, change = add.inputs
    match operations:
        case [RmsNorm(group=None, scale=1) as norm, *inner, Linear() | Experts() as writer] if (
            norm.inputs == (stream,) and writer.output is change
        ):
            readers = [each for each in inner if isinstance(each, Linear) and each.inputs == (norm.output,)]
            between = [each for each in inner if each not in readers]
            if not any(
                isinstance(each, Linear | Experts) or {stream, norm.output} & {*each.inputs} for each in between
            ):
                return Residual(norm, readers, between, writer, add.scale)
    raise graph.refuse("this architecture's blocks are not a norm, matrices and a sum. Do not calibrate it.")


def last_norm(graph: Graph) -> RmsNorm:
    match graph.stages[-1]:
        case [RmsNorm(group=None) as norm, Linear()]:
            return norm
    raise graph.refuse("this model does not end in a norm and a head. Do not calibrate it.")
