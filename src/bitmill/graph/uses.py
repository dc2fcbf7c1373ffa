"""Which operation makes each value of a graph, and which read it."""

from collections import defaultdict
from collections.abc import Sequence

from bitmill.graph.operations import Operation, Rows


class Uses:
    def __init__(self, operations: Sequence[Operation]) -> None:
        self.makers = {operation.output: operation for operation in operations}
        self.readers: dict[Rows, list[Operation]] = defaultdict(list)
        for operation in operations:
            for rows in operation.inputs:
                self.readers[rows].append(operation)

    def maker_of(self, rows: Rows) -> Operation | None:
        """The operation that gives these rows, if no more than one reads them."""
        return self.makers[rows] if len(self.readers[rows]) <= 1 else None
