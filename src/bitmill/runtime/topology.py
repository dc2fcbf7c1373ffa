"""The cores that this process may use, and how many threads are worth starting on them.

A second thread on one core adds nothing. Prefill has many tasks, so an efficiency core takes fewer and still helps.
A job of decode ends when its slowest thread does, so there such a core may hold the others back.
"""

import ctypes
import math
import os
import struct
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from bitmill.base import cgroups

MAX_NODES = 16
# Of the largest capacity. Arm's middle cores have about 0.8, efficiency cores a half, and in-order ones 0.2 to 0.4.
_FAST_SHARE = 0.65
_HELPFUL_SHARE = 0.42
_MANY_CORES = 12  # Half of so many may fill the memory bus already.


@dataclass(frozen=True)
class Topology:
    fast_cores: int
    slow_cores: int
    cpus: int  # Hardware threads.
    nodes: tuple[frozenset[int], ...] = ()  # The CPUs of each NUMA node, if there are several with as many cores.
    quota: float = math.inf  # A container's, in cores.

    @property
    def prefill_threads(self) -> int:
        return self._allowed(self.fast_cores + self.slow_cores)

    @property
    def decode_threads(self) -> list[int]:
        """The numbers that are worth trying, with the likeliest first."""
        fast = self._allowed(self.fast_cores)
        fewer = [self._allowed(fast // 2)] if fast >= _MANY_CORES else []
        return list(dict.fromkeys([fast, self.prefill_threads, *fewer]))

    def has_spare_cpu(self, threads: int) -> bool:
        return threads + 1 <= min(self.cpus, self.quota)

    def _allowed(self, cores: int) -> int:
        threads = max(1, math.floor(min(cores, self.quota)))
        nodes = max(len(self.nodes), 1)
        return threads // nodes * nodes if threads >= 4 * nodes else threads  # Evenly on all, if that costs little.


def host() -> Topology:
    if sys.platform == "linux":
        return of_linux(os.sched_getaffinity(0))
    if sys.platform == "darwin":
        return of_macos(_sysctl)
    if sys.platform == "win32":
        return of_windows(*_windows_records())
    return Topology(os.cpu_count() or 1, 0, os.cpu_count() or 1)


def of_linux(allowed: Collection[int], root: Path = Path("/")) -> Topology:
    devices = root / "sys/devices"

    def read(path: str | Path) -> str:
        try:
            return (devices / path).read_text().strip()
        except OSError:
            return ""

    cores = {read(f"system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu: cpu for cpu in allowed}.values()
    capacities = {cpu: int(read(f"system/cpu/cpu{cpu}/cpu_capacity") or 1) for cpu in cores}
    if performance := _cpu_list(read("cpu_core/cpus")):  # Intel's hybrid CPUs state capacities only at times.
        capacities = {cpu: 2 if cpu in performance else 1 for cpu in cores}
    shares = [capacity / max(capacities.values()) for capacity in capacities.values()]
    fast = sum(share >= _FAST_SHARE for share in shares)
    slow = sum(_HELPFUL_SHARE <= share < _FAST_SHARE for share in shares)

    by_node: dict[int, frozenset[int]] = {}
    for file in devices.glob("system/node/node*/cpulist"):
        if own := _cpu_list(read(file)).intersection(allowed):
            by_node[int(file.parent.name.removeprefix("node"))] = own
    nodes = tuple(by_node[number] for number in sorted(by_node))
    are_alike = 1 < len(nodes) <= MAX_NODES and len({len(node.intersection(cores)) for node in nodes}) == 1
    return Topology(fast, slow, len(allowed), nodes if are_alike else (), cgroups.cpu_quota(root))


def _cpu_list(text: str) -> frozenset[int]:
    """Parses a list of CPUs in the form 0-3,8."""
    spans = [part.split("-") for part in text.split(",") if part]
    return frozenset(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))


def of_macos(sysctl: Callable[[str], bytes]) -> Topology:
    """Only a level's name tells its kind: below an M5 Max's "Super" cores are "Performance" ones."""

    def number(name: str) -> int:
        return int.from_bytes(sysctl(name), "little")

    levels = (f"hw.perflevel{level}" for level in range(1, number("hw.nperflevels")))
    slow = sum(number(f"{level}.physicalcpu") for level in levels if b"Efficiency" in sysctl(f"{level}.name"))
    return Topology(number("hw.physicalcpu") - slow, slow, number("hw.logicalcpu"))


def of_windows(records: bytes, affinity: int) -> Topology:
    """Takes a SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX for each core. An affinity of 0 allows all."""
    cores: Counter[int] = Counter()  # By efficiency class, of which the highest is the fastest.
    cpus = 0
    while records:
        size, efficiency_class, threads = struct.unpack_from("<4xIxB22xQ", records)
        if usable := threads & (affinity or threads):
            cores[efficiency_class] += 1
            cpus += usable.bit_count()
        records = records[size:]
    fast = cores[max(cores, default=0)]
    return Topology(fast, cores.total() - fast, cpus)


if sys.platform == "darwin":

    def _sysctl(name: str) -> bytes:
        """A name that the system lacks gives zeros."""
        value = ctypes.create_string_buffer(64)
        size = ctypes.c_size_t(len(value))
        ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t())
        return value.raw


if sys.platform == "win32":

    def _windows_records() -> tuple[bytes, int]:
        kernel32 = ctypes.windll.kernel32
        each_core = 0
        size = ctypes.c_uint32()
        kernel32.GetLogicalProcessorInformationEx(each_core, None, ctypes.byref(size))
        records = ctypes.create_string_buffer(size.value)
        kernel32.GetLogicalProcessorInformationEx(each_core, records, ctypes.byref(size))
        this_process = ctypes.c_void_p(-1)
        own = ctypes.c_size_t()
        whole = ctypes.c_size_t()
        kernel32.GetProcessAffinityMask(this_process, ctypes.byref(own), ctypes.byref(whole))
        return records.raw, 0 if own.value == whole.value else own.value


@contextmanager
def running_on(cpus: Collection[int]) -> Iterator[None]:
    """Keeps this thread on a NUMA node's CPUs. Threads that it starts stay there, and so does memory that it fills."""
    if sys.platform != "linux" or not cpus:
        yield
        return
    before = os.sched_getaffinity(0)
    with suppress(OSError):  # A container's CPUs can be taken away while it runs.
        os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
