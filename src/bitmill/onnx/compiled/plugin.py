"""The execution provider of a compiled model, in generated code. It runs that model's `EPContext` nodes.

It runs on any CPU of its architecture, and keeps no global state: each session maps the weights for itself.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from bitmill.onnx import c_api
from bitmill.onnx.c_api import PROVIDER_VERSION
from bitmill.onnx.calling import NativeApi, give_null, nothing
from bitmill.onnx.compiled import cpu_features
from bitmill.onnx.compiled.image import Image, checksum
from bitmill.onnx.compiled.libc import addresses, libc, text
from bitmill.onnx.regions.records import Fused, Port
from bitmill.onnx.runner import Runner
from bitmill.runtime.workers import MAX_THREADS
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.target import Target
from bitmill.simd.types import BYTES, I32, I64, U8
from bitmill.simd.values import Value

SOURCE = "bitmill"  # The attribute that marks our nodes.
MODEL_PATH_SETTING = "ep.context_file_path"

_TABLE_BYTES = 64 * 8  # Of ONNX Runtime's tables of functions, with room to grow. Those that we lack are null.
_MAX_TEXT = 4096
_MAX_PORTS = 4096
# Linux's numbers, which are the same on x86-64 and Arm.
_O_CLOEXEC = 0x80000
_SEEK_END = 2
_PROT_READ, _PROT_WRITE = 1, 2
_MAP_PRIVATE = 2
_MADV_HUGEPAGE = 14


@dataclass(frozen=True)
class Contents:
    """What a library knows of its model."""

    image: Image
    partitions: list[str]  # The name of each region's node.
    functions: dict[Target, list[str]]  # Each target's symbols for the image's functions, with the fastest first.


class _Owner(Record):
    """What follows a factory's or a provider's table of functions. Its name and the model's path follow in turn."""

    api = Field(BYTES.pointer)
    functions = Field(BYTES.pointer)
    weights = Field(BYTES)

    @classmethod
    def of(cls, table: Value) -> "_Owner":
        return cls(table + _TABLE_BYTES)

    @property
    def name(self) -> Value:
        return self.address + self.size()

    @property
    def model_path(self) -> Value:
        return self.name + _MAX_TEXT


def create_factories(b: Builder, contents: Contents) -> None:
    """The provider takes the name that the library is registered under, so that a process can have several."""
    name, api_base, _, factories, _, count = (b.parameter() for _ in range(6))
    get_api = api_base.view(BYTES)[0]
    table = get_api(PROVIDER_VERSION, returns=BYTES.pointer)
    too_old = text(b, f"bitmill: a compiled model needs ONNX Runtime 1.{PROVIDER_VERSION} or later.")
    NativeApi(b, get_api(1, returns=BYTES.pointer)).fail_if(table.eq(0), too_old)
    functions = {
        **dict.fromkeys((1, 2), _inner(b, _name)),  # And its vendor's.
        3: _inner(b, _supported_devices),
        4: _inner(b, lambda b: _create_provider(b, contents)),
        5: _inner(b, lambda b: _release_provider(b, contents.image)),
        **dict.fromkeys((6, 10, 12), _inner(b, nothing)),  # No vendor id, no allocator to release, no streams.
        7: _inner(b, lambda b: b.finish(text(b, "1.0.0").as_integer())),
        9: _inner(b, lambda b: give_null(b, 3)),  # No allocator of its own,
        11: _inner(b, lambda b: give_null(b, 1)),  # and no transfer of data.
    }
    factories.view(BYTES).store(_new_table(b, table, name, functions))
    count.view(I64).store(1)


def release_factory(b: Builder) -> None:
    libc(b, "free")(b.parameter())


def _inner(outer: Builder, function: Callable[[Builder], None]) -> Value:
    b, address = outer.function()
    function(b)
    return address


def _new_table(b: Builder, api: Value, name: Value, functions: dict[int, Value]) -> Value:
    table = libc(b, "calloc")(1, _TABLE_BYTES + _Owner.size() + 2 * _MAX_TEXT, returns=BYTES)
    NativeApi(b, api).fail_if(table.eq(0), text(b, "bitmill: out of memory."))
    table.view(I64).store(PROVIDER_VERSION)
    for slot, function in functions.items():
        table.view(BYTES)[slot] = function
    owner = _Owner.of(table)
    owner.api = api
    libc(b, "strncpy")(owner.name, name, _MAX_TEXT - 1)
    return table


def _name(b: Builder) -> None:
    b.finish(_Owner.of(b.parameter()).name.as_integer())


def _supported_devices(b: Builder) -> None:
    factory, devices, count = b.parameter(), b.parameter(BYTES.pointer), b.parameter(I64)
    results, _, found = b.parameter(), b.parameter(), b.parameter(I64.pointer)
    api = NativeApi(b, _Owner.of(factory).api)
    found.store(0)
    with b.loop(0, count) as index, b.when(api.call("HardwareDevice_Type", devices[index]).to(I32).eq(c_api.CPU)):
        found.store(1)
        b.finish(api.for_providers(c_api.CREATE_DEVICE)(factory, devices[index], 0, 0, results))


def _create_provider(b: Builder, contents: Contents) -> None:
    factory, _, _, _, options, _, result = (b.parameter() for _ in range(7))
    owner = _Owner.of(factory)
    api = NativeApi(b, owner.api)
    kernels = _kernels_for_this_cpu(b, api, contents)
    functions = {
        1: _inner(b, _name),
        2: _inner(b, _claim),
        3: _inner(b, lambda b: _open_regions(b, contents)),
        4: _inner(b, nothing),
    }
    table = _new_table(b, owner.api, owner.name, functions)
    provider = _Owner.of(table)
    provider.functions = kernels
    room = b.stack(I64)
    room.store(_MAX_TEXT)
    api.attempt("GetSessionConfigEntry", options, text(b, MODEL_PATH_SETTING), provider.model_path, room)
    result.view(BYTES).store(table)


def _kernels_for_this_cpu(b: Builder, api: NativeApi, contents: Contents) -> Value:
    wish = libc(b, "getenv")(text(b, "BITMILL_TARGET"), returns=BYTES)
    wish = wish.eq(0).select(text(b, ""), wish)
    chosen = b.stack(BYTES.pointer)
    chosen.store(0)
    for index, (target, symbols) in reversed(list(enumerate(contents.functions.items()))):
        is_wanted = wish.load().eq(0) | _same_text(b, wish, text(b, target.name))
        with b.when(is_wanted & cpu_features.can_run(b, target)):
            chosen.store(addresses(b, f"kernels{index}", symbols))
    names = ", ".join(dict.fromkeys(target.name for target in contents.functions))
    wrong_wish = f"bitmill: BITMILL_TARGET names none of {names} that this CPU can run. Unset it."
    api.fail_if(chosen.load().eq(0) & wish.load().ne(0), text(b, wrong_wish))
    unserved = f"bitmill: this CPU can run none of the compiled targets, which are {names}. Use the original model."
    api.fail_if(chosen.load().eq(0), text(b, unserved))
    return chosen.load()


def _release_provider(b: Builder, image: Image) -> None:
    _, table = b.parameter(), b.parameter()
    weights = _Owner.of(table).weights
    with b.when(weights.ne(0)):
        libc(b, "munmap")(weights, image.nbytes)
    libc(b, "free")(table)


def _claim(b: Builder) -> None:
    provider, graph, support = (b.parameter() for _ in range(3))
    api = NativeApi(b, _Owner.of(provider).api)
    count = api.get("Graph_GetNumNodes", graph).as_integer()
    nodes = libc(b, "calloc")(count + 1, 8, returns=BYTES.pointer)
    api.fail_if(nodes.eq(0), text(b, "bitmill: out of memory."))
    status = b.variable(api.call("Graph_GetNodes", graph, nodes, count))
    with b.loop(0, count) as index, b.when(status.value.eq(0)):
        is_context = _same_text(b, api.get("Node_GetOperatorType", nodes[index]), text(b, "EPContext"))
        with b.when(is_context), b.when(_same_text(b, _attribute(b, api, nodes[index], "source"), text(b, SOURCE))):
            status.value = api.for_providers(c_api.ADD_NODES_TO_FUSE)(support, nodes + index, 1, 0)
    libc(b, "free")(nodes)
    b.finish(status.value)


def _open_regions(b: Builder, contents: Contents) -> None:
    provider = _Owner.of(b.parameter())
    graphs, fused_nodes, count = b.parameter(BYTES.pointer), b.parameter(BYTES.pointer), b.parameter(I64)
    results = b.parameter(BYTES.pointer)
    api = NativeApi(b, provider.api)
    with b.loop(0, count) as index:
        node = api.get("Graph_GetNodes", graphs[index], then=(1,))
        partition = _attribute(b, api, node, "partition_name")
        offset = b.variable(-1)
        for name, root in zip(contents.partitions, contents.image.roots, strict=True):
            with b.when(_same_text(b, partition, text(b, name))):
                offset.value = root
        foreign = "bitmill: this library was compiled for another model. Use the one from this model's folder."
        api.fail_if(offset.value < 0, text(b, foreign))
        with b.when(provider.weights.eq(0)):
            _map_weights(b, api, provider, _path_of_weights(b, api, provider, graphs[index], node), contents.image)
        region = Fused(provider.weights + offset.value)
        region.api = provider.api
        Runner(region.runner).threads = _usable_cpus(b)
        _match_ports(b, api, "Inputs", node, fused_nodes[index], region.input_ports, region.input_count)
        _match_ports(b, api, "Outputs", node, fused_nodes[index], region.output_ports, region.output_port_count)
        results[index] = region.address


def _path_of_weights(b: Builder, api: NativeApi, provider: _Owner, graph: Value, node: Value) -> Value:
    """The node names them from the model's folder."""
    own = api.get("Graph_GetModelPath", graph)
    model = own.load().eq(0).select(provider.model_path, own)
    unknown = f"bitmill: to load a compiled model from memory, give its path in the setting {MODEL_PATH_SETTING}."
    api.fail_if(model.load().eq(0), text(b, unknown))
    path = b.stack(U8, 2 * _MAX_TEXT)
    libc(b, "strncpy")(path, model, _MAX_TEXT)
    path[_MAX_TEXT] = 0
    slash = libc(b, "strrchr")(path, ord("/"), returns=BYTES)
    libc(b, "strcpy")(slash.eq(0).select(path, slash + 1), _attribute(b, api, node, "ep_cache_context"))
    return path


def _map_weights(b: Builder, api: NativeApi, provider: _Owner, path: Value, image: Image) -> None:
    def fail_if(condition: Value, problem: str) -> None:
        with b.when(condition):
            message = b.stack(U8, 3 * _MAX_TEXT)
            libc(b, "strcpy")(message, text(b, "bitmill: "))
            libc(b, "strcat")(message, path)
            libc(b, "strcat")(message, text(b, problem))
            api.fail(message)

    descriptor = libc(b, "open")(path, _O_CLOEXEC, returns=I32)
    fail_if(descriptor < 0, " cannot be opened. It holds the weights, and belongs beside the model.")
    size = libc(b, "lseek")(descriptor, 0, _SEEK_END)
    start = libc(b, "mmap")(0, image.nbytes, _PROT_READ, _MAP_PRIVATE, descriptor, 0, returns=BYTES)
    libc(b, "close")(descriptor)
    no_room = " cannot be mapped into memory."
    fail_if(start.as_integer().eq(-1), no_room)
    provider.weights = start  # From here on, releasing the provider unmaps it.
    wrong = " is damaged, or belongs to another model. Copy it again, or run `bitmill compile` again."
    fail_if(size.ne(image.nbytes), wrong)
    libc(b, "madvise")(start, image.nbytes, _MADV_HUGEPAGE)
    fail_if(checksum(b, start, image.nbytes).ne(image.checksum), wrong)
    fail_if(libc(b, "mprotect")(start, image.record_bytes, _PROT_READ | _PROT_WRITE, returns=I32).ne(0), no_room)
    image.relocate(b, start, provider.functions)


def _usable_cpus(b: Builder) -> Value:
    """ONNX Runtime does not tell the size of its pool. Too high a number only makes the tasks smaller."""
    mask = b.stack(U8, MAX_THREADS // 8)
    count = b.variable(0)
    with b.when(libc(b, "sched_getaffinity")(0, MAX_THREADS // 8, mask, returns=I32).eq(0)):
        with b.loop(0, MAX_THREADS) as cpu:
            count.value += mask[cpu // 8].to(I64) >> cpu % 8 & 1
    return count.value.eq(0).select(MAX_THREADS, count.value)


def _match_ports(b: Builder, api: NativeApi, kind: str, node: Value, fused: Value, ports: Value, count: Value) -> None:
    """ONNX Runtime wraps the node in another, whose inputs and outputs may be in another order."""
    changed = text(b, "bitmill: the inputs or outputs of a compiled node have been changed. Compile the model again.")
    api.fail_if(api.get(f"Node_GetNum{kind}", node).as_integer().ne(count), changed)
    with _each_name(b, api, kind, node) as (own, name):
        port = Port(ports, own)
        port.number = -1
        with _each_name(b, api, kind, fused) as (number, other), b.when(_same_text(b, name, other)):
            port.number = number
        api.fail_if(port.number < 0, changed)


@contextmanager
def _each_name(b: Builder, api: NativeApi, kind: str, node: Value) -> Iterator[tuple[Value, Value]]:
    values = b.stack(BYTES, _MAX_PORTS)
    count = api.get(f"Node_GetNum{kind}", node).as_integer().min(_MAX_PORTS)
    api.checked(f"Node_Get{kind}", node, values, count)
    with b.loop(0, count) as index, b.when(values[index].ne(0)):
        yield index, api.get("GetValueInfoName", values[index])


def _attribute(b: Builder, api: NativeApi, node: Value, name: str) -> Value:
    """Returns a string, which is empty if the node has no such attribute."""
    content = b.stack(U8, _MAX_TEXT)
    libc(b, "memset")(content, 0, _MAX_TEXT)
    attribute = b.stack(BYTES)
    attribute.store(0)
    api.attempt("Node_GetAttributeByName", node, text(b, name), attribute)
    with b.when(attribute.load().ne(0)):
        api.attempt("ReadOpAttr", attribute.load(), c_api.STRING_ATTRIBUTE, content, _MAX_TEXT - 1, b.stack(I64))
    return content


def _same_text(b: Builder, one: Value, other: Value) -> Value:
    return libc(b, "strcmp")(one, other, returns=I32).eq(0)
