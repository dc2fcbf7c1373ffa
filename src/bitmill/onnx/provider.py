"""A plugin execution provider, which takes each region of a graph as one node, and leaves the rest.

What ONNX Runtime may call as the process ends is native, since Python may be gone by then.
"""

import ctypes
import functools
import sys
from collections.abc import Hashable
from ctypes import c_size_t, c_void_p
from dataclasses import dataclass, field

import numpy as np

from bitmill.kernels.matmul import arena
from bitmill.kernels.matmul.packed import Packed
from bitmill.onnx import c_api
from bitmill.onnx.c_api import PROVIDER_VERSION, Api, api_at, callback, guarded
from bitmill.onnx.calling import give_null, nothing
from bitmill.onnx.graph_api import SessionGraph, new_node
from bitmill.onnx.operators import Choice
from bitmill.onnx.placement import creation
from bitmill.onnx.regions.partition import Partition
from bitmill.onnx.regions.plan import RegionPlan
from bitmill.onnx.regions.ports import region_record
from bitmill.runtime.pool import function_address, keep_forever
from bitmill.simd import jit
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Memory, Record
from bitmill.simd.types import BYTES, I32

NAME = "BitmillExecutionProvider"
CPU = "CPUExecutionProvider"
IN_ORDER = (NAME, CPU)  # If the second is not named, ONNX Runtime warns of each session that uses it.
_ERRORS_ONLY = 3
_SPARE_SLOTS = 64  # Functions that we lack are null.


@dataclass
class _Provider:
    table: Memory
    choice: Choice
    regions: list[Memory] = field(default_factory=list)
    partition: Partition | None = None  # From claiming its regions until compiling them.


_providers: dict[int, _Provider] = {}
keep_forever(_providers)


class _Owner(Record):
    """What follows a factory's or a provider's table of functions."""

    python_is_running = Field(BYTES)
    release = Field(BYTES)


def _table(functions: dict[int, int]) -> Memory:
    words = np.zeros(_SPARE_SLOTS, np.int64)
    words[[0, *functions]] = [PROVIDER_VERSION, *functions.values()]
    owner = _Owner.fill(python_is_running=function_address(ctypes.pythonapi.Py_IsInitialized), release=_release())
    return Memory.join([Memory(words.tobytes(), []), owner, Memory(f"{NAME}\0".encode().ljust(32, b"\0"), [])])


def name_of(b: Builder) -> None:
    b.finish((b.parameter() + (8 * _SPARE_SLOTS + _Owner.size())).as_integer())


def release_provider(b: Builder) -> None:
    owner = _Owner(b.parameter() + 8 * _SPARE_SLOTS)
    provider = b.parameter()
    with b.when(owner.python_is_running(returns=I32).ne(0)):
        owner.release(provider)


@functools.cache
def _release() -> int:
    def release(provider: int) -> int:
        del _providers[provider]
        return 0

    return callback(release, 1)


def create_factories(name: int, api_base: int, logger: int, factories: int, maximum: int, count: int) -> int:
    c_size_t.from_address(factories).value = _factory(api_at(api_base)).address
    c_size_t.from_address(count).value = 1
    return 0


@functools.cache
def _factory(api: Api) -> Memory:
    def supported_devices(factory: int, devices: int, count: int, results: int, maximum: int, found: int) -> None:
        hardware = (c_size_t * count).from_address(devices)
        cpu = next(each for each in hardware if api.call("HardwareDevice_Type", each) & 0xFFFFFFFF == c_api.CPU)
        api.checked_in("GetEpApi", c_api.CREATE_DEVICE, factory, cpu, None, None, results)
        c_size_t.from_address(found).value = 1

    def create_provider(
        factory: int, devices: int, metadata: int, count: int, options: int, log: int, out: int
    ) -> None:
        table = _table(functions)
        _providers[table.address] = _Provider(table, Choice.of(functools.partial(api.setting, options)))
        c_size_t.from_address(out).value = table.address

    name = jit.native(name_of)
    idle = jit.native(nothing)
    functions = {1: name, 2: guarded(api, functools.partial(_claim, api), 3), 4: idle}
    functions[3] = guarded(api, functools.partial(_compile, api), 6)
    version = ctypes.create_string_buffer(b"1.0.0")
    table = _table(
        {
            **dict.fromkeys((1, 2), name),  # And its vendor's.
            3: guarded(api, supported_devices, 6),
            4: guarded(api, create_provider, 7),
            5: jit.native(release_provider),
            **dict.fromkeys((6, 10, 12), idle),  # No vendor id, no allocator to release, no streams.
            7: callback(lambda _: ctypes.addressof(version), 1),
            9: jit.native(give_null, 3),  # No allocator of its own,
            11: jit.native(give_null, 1),  # and no transfer of data.
        }
    )
    keep_forever(table)
    return table


def _claim(api: Api, provider: int, handle: int, support: int) -> None:
    """Nodes inside an If or a Loop are left to the custom operators."""
    if not creation.fuses or api.get(c_void_p, "Graph_GetParentNode", handle):
        return
    try:
        graph = SessionGraph(api, handle)
        partition = _providers[provider].partition = Partition(graph.view)
    except Exception as error:  # ONNX Runtime would only log it, and go on without regions.
        creation.failure = error
        raise
    for node in graph.view.nodes:
        if node.domain != NAME and not node.operator.startswith(NAME):
            creation.place(node.name, node.operator, reason=partition.reasons.get(node))
    dropping_constants = np.array([PROVIDER_VERSION, 1], np.uint32)
    for region in partition.regions:
        nodes = (c_size_t * len(region.nodes))(*(graph.handles[node] for node in region.nodes))
        api.checked_in("GetEpApi", c_api.ADD_NODES_TO_FUSE, support, nodes, len(nodes), dropping_constants.ctypes.data)


def _compile(api: Api, provider: int, graphs: int, fused_nodes: int, count: int, results: int, contexts: int) -> None:
    own = _providers[provider]
    choice, kept = own.choice, own.regions
    whole, own.partition = own.partition, None
    handles, fused, records = ((c_size_t * count).from_address(each) for each in (graphs, fused_nodes, results))
    ports = []
    tables: dict[Hashable, Packed] = {}
    for index in range(count):
        graph = SessionGraph(api, handles[index])
        inputs, outputs = (graph.names("Node", kind, fused[index]) for kind in ("Inputs", "Outputs"))
        (region,) = Partition(graph.view, whole=whole).regions
        assert len(region.nodes) == len(graph.view.nodes)
        with arena.together():
            built = RegionPlan(graph.view, region, [name for name in outputs if name in region.values], choice, tables)
        for node in region.nodes:
            creation.ran(node.name, node.operator, built.kernels.get(node, "float"), choice, node.attributes, len(kept))
        for node, departure in built.departures.items():
            creation.warn_of_departure(f"bitmill's {node.operator}, node {node.name!r}", departure)
        kept.append(region_record(None if creation.save else api.address, region, built, inputs, outputs))
        records[index] = kept[-1].address
        ports.append((inputs, outputs))
    if creation.save:
        nodes = (c_size_t * count).from_address(contexts)
        for index, attributes in enumerate(creation.save(kept[-count:])):
            name = api.get(ctypes.c_char_p, "Node_GetName", fused[index])
            nodes[index] = new_node(api, name, "EPContext", *ports[index], attributes)


def append(api: Api, options: int, library: str) -> None:
    """Adds the provider to a session's options. ONNX Runtime has one environment, which it counts the users of."""
    environment, devices = _devices(api, library)
    for name in IN_ORDER:
        device = (c_size_t * 1)(devices[name])
        api.checked("SessionOptionsAppendExecutionProvider_V2", options, environment, device, 1, None, None, 0)


@functools.cache
def _devices(api: Api, library: str) -> tuple[int, dict[str, int]]:
    environment = api.get(c_void_p, "CreateEnv", _ERRORS_ONLY, b"bitmill")
    path = ctypes.create_unicode_buffer(library) if sys.platform == "win32" else library.encode()
    api.checked("RegisterExecutionProviderLibrary", environment, NAME.encode(), path)
    first = c_size_t()
    count = api.get(c_size_t, "GetEpDevices", environment, ctypes.byref(first))
    devices = (c_size_t * count).from_address(first.value)
    return environment, {ctypes.string_at(api.call("EpDevice_EpName", each)).decode(): each for each in devices}
