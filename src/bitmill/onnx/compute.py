"""The native functions that ONNX Runtime calls to run a node, and to drop it."""

from bitmill.onnx.c_api import INVALID_ARGUMENT, SLOTS
from bitmill.runtime.calls import Team
from bitmill.runtime.plan import Invocation
from bitmill.simd.builder import Builder
from bitmill.simd.records import CACHE_LINE, Field, Record
from bitmill.simd.types import BYTES, I32, I64
from bitmill.simd.values import Operand, Value

MAX_RANK = 64


class Node(Record):
    """Its plan's arguments are the output, and then each of `inputs`."""

    api = Field(BYTES.pointer)
    through_python = Field(BYTES)  # If the weights are fed at run time: a function that stands in for `compute`.
    inputs = Field(BYTES)
    input_count = Field()
    outputs = Field()
    run_program = Field(BYTES)
    program = Field(BYTES)
    rows_at_once = Field()
    scratch_per_row = Field()
    fixed_scratch = Field()
    threads = Field()
    allocate = Field(BYTES)
    free = Field(BYTES)
    out_of_memory = Field(BYTES)
    python_is_running = Field(BYTES)
    release = Field(BYTES)


class Input(Record):
    index = Field()
    width = Field()
    misshapen = Field(BYTES)  # The message if it is not `width` wide, with the first input's rows.


def compute(b: Builder) -> None:
    node = Node.parameter(b)
    context = b.parameter()
    with b.when(node.through_python.ne(0)):
        b.finish(node.through_python(node.address, context))

    def api(name: str, *arguments: Operand) -> Value:
        return node.api[SLOTS[name]](*arguments)

    def checked(name: str, *arguments: Operand) -> None:
        status = api(name, *arguments)
        with b.when(status.ne(0)):
            b.finish(status)

    def get(name: str, *arguments: Operand) -> Value:
        result = b.stack(BYTES)
        checked(name, *arguments, result)
        return result.load()

    def fail_if(condition: Value, message: Value) -> None:
        with b.when(condition):
            b.finish(api("CreateStatus", INVALID_ARGUMENT, message))

    team = Team.on_stack(
        b, parallel_for=node.api[SLOTS["KernelContext_ParallelFor"]], context=context, threads=node.threads, upcoming=0
    )
    call = Invocation.with_room(b)
    call.program = node.program
    call.team = team.address
    call.first_row = 0
    shape = b.stack(I64, MAX_RANK)
    rank = b.stack(I64)
    with b.loop(0, node.input_count) as position:
        expected = Input(node.inputs, position)
        tensor = get("KernelContext_GetInput", context, expected.index)
        info = get("GetTensorTypeAndShape", tensor)
        checked("GetDimensionsCount", info, rank)
        checked("GetDimensions", info, shape, rank[0].min(MAX_RANK))
        api("ReleaseTensorTypeAndShapeInfo", info)
        fail_if((rank[0] < 1) | (rank[0] > MAX_RANK), expected.misshapen)
        fail_if(shape[rank[0] - 1].ne(expected.width), expected.misshapen)
        rows = b.variable(1)
        with b.loop(0, rank[0] - 1) as axis:
            rows.value *= shape[axis]
        with b.when(position.eq(0)):
            call.stop_row = rows.value
            shape[rank[0] - 1] = node.outputs
            call.arguments[0] = get("GetTensorMutableData", get("KernelContext_GetOutput", context, 0, shape, rank[0]))
        fail_if(rows.value.ne(call.stop_row), expected.misshapen)
        call.arguments[position + 1] = get("GetTensorMutableData", tensor)

    nbytes = node.fixed_scratch + node.scratch_per_row * call.stop_row.min(node.rows_at_once)
    memory = node.allocate(nbytes + CACHE_LINE, returns=BYTES)
    fail_if(memory.eq(0), node.out_of_memory)
    call.scratch = memory + (-memory.as_integer() & CACHE_LINE - 1)
    node.run_program(call.address)
    node.free(memory)


def destroy(b: Builder) -> None:
    """A session may outlive the interpreter, and then must not call into it."""
    node = Node.parameter(b)
    with b.when(node.python_is_running(returns=I32).ne(0)):
        node.release(node.address)
