"""ONNX Runtime's C API, from generated code. A failure leaves the function with its status."""

from bitmill.onnx.c_api import INVALID_ARGUMENT, SLOTS
from bitmill.runtime.calls import Executor
from bitmill.simd.builder import Builder
from bitmill.simd.types import BYTES, I64
from bitmill.simd.values import Operand, Value

MAX_RANK = 64


class NativeApi:
    def __init__(self, b: Builder, table: Value) -> None:
        self._b = b
        self._table = table

    def call(self, name: str, *arguments: Operand) -> Value:
        return self._table[SLOTS[name]](*arguments)

    def checked(self, name: str, *arguments: Operand) -> None:
        status = self.call(name, *arguments)
        with self._b.when(status.ne(0)):
            self._b.finish(status)

    def attempt(self, name: str, *arguments: Operand) -> None:
        """Goes on if it fails."""
        status = self.call(name, *arguments)
        with self._b.when(status.ne(0)):
            self.call("ReleaseStatus", status)

    def get(self, name: str, *arguments: Operand, then: tuple[Operand, ...] = ()) -> Value:
        """Returns the word that a function stores through the parameter after `arguments`."""
        result = self._b.stack(BYTES)
        self.checked(name, *arguments, result, *then)
        return result.load()

    def for_providers(self, slot: int) -> Value:
        return self._table[SLOTS["GetEpApi"]](returns=BYTES.pointer)[slot]

    def fail(self, message: Value) -> None:
        self._b.finish(self.call("CreateStatus", INVALID_ARGUMENT, message))

    def fail_if(self, condition: Value, message: Value) -> None:
        with self._b.when(condition):
            self.fail(message)


class Context(NativeApi):
    """The kernel context of one run of a node."""

    def __init__(self, b: Builder, api: Value, context: Value) -> None:
        super().__init__(b, api)
        self._context = context

    def executor(self, threads: Value) -> Executor:
        parallel_for = self._table[SLOTS["KernelContext_ParallelFor"]]
        return Executor.on_stack(
            self._b, parallel_for=parallel_for, context=self._context, threads=threads, further_nodes=0, prefetch_hint=0
        )

    def input(self, index: Operand, misshapen: Value) -> tuple[Value, Value, Value]:
        """Returns an input's data, its rank, and its shape, with room for one more axis."""
        b = self._b
        shape = b.stack(I64, MAX_RANK + 1)
        rank = b.stack(I64)
        tensor = self.get("KernelContext_GetInput", self._context, index)
        self.fail_if(tensor.eq(0), misshapen)
        info = self.get("GetTensorTypeAndShape", tensor)
        self.checked("GetDimensionsCount", info, rank)
        self.checked("GetDimensions", info, shape, rank[0].min(MAX_RANK))
        self.call("ReleaseTensorTypeAndShapeInfo", info)
        self.fail_if(rank[0] > MAX_RANK, misshapen)
        return self.get("GetTensorMutableData", tensor), rank[0], shape

    def output(self, index: Operand, shape: Value, rank: Operand) -> Value:
        return self.get("GetTensorMutableData", self.get("KernelContext_GetOutput", self._context, index, shape, rank))

    def product(self, shape: Value, axes: Value) -> Value:
        total = self._b.variable(1)
        with self._b.loop(0, axes) as axis:
            total.value *= shape[axis]
        return total.value


def nothing(b: Builder) -> None:
    """Succeeds."""


def give_null(b: Builder, place: int) -> None:
    """Succeeds, with a null result in its parameter of this number."""
    [b.parameter(BYTES.pointer) for _ in range(place + 1)][-1].store(0)
