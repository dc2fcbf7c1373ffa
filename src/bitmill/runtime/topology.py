"""How many threads are worth starting.

A step ends when its slowest thread does. So a second thread on one core adds nothing, and an efficiency core
holds the others back.
"""

import ctypes
import math
import os
import struct
import sys
from collections.abc import Collection
from pathlib import Path

from bitmill.base import cgroups

# Arm's middle cores have about 0.8 of the capacity of its largest, and its little ones at most 0.55.
_FAST_SHARE = 0.65


def usable_cores() -> int:
    """The fast physical cores that affinity and a container's CPU quota allow."""
    if sys.platform == "linux":
        cores = linux_cores(os.sched_getaffinity(0))
    elif sys.platform == "darwin":
        cores = _sysctl("hw.perflevel0.physicalcpu") or _sysctl("hw.physicalcpu")
    elif sys.platform == "win32":
        cores = windows_cores(*_windows_topology())
    else:
        cores = os.cpu_count() or 1
    return max(1, math.floor(min(cores, cgroups.cpu_quota())))


def linux_cores(allowed: Collection[int], devices: Path = Path("/sys/devices")) -> int:
    def read(path: str) -> str:
        try:
            return (devices / path).read_text().strip()
        except OSError:
            return ""

    performance = _cpu_list(read("cpu_core/cpus"))  # Intel's hybrid CPUs.
    cpus = performance.intersection(allowed) or allowed
    capacities = {cpu: int(read(f"system/cpu/cpu{cpu}/cpu_capacity") or 1) for cpu in cpus}
    enough = _FAST_SHARE * max(capacities.values())
    fast = [cpu for cpu in cpus if capacities[cpu] >= enough]
    return len({read(f"system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in fast})


def _cpu_list(text: str) -> set[int]:
    """Parses a list of CPUs in the form 0-3,8."""
    spans = [part.split("-") for part in text.split(",") if part]
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def windows_cores(records: bytes, affinity: int) -> int:
    """Counts cores from a SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX for each core. An affinity of 0 allows all."""
    efficiency_classes = []  # The highest is the fastest.
    while records:
        size, efficiency_class, threads = struct.unpack_from("<4xIxB22xQ", records)
        if threads & affinity or not affinity:
            efficiency_classes.append(efficiency_class)
        records = records[size:]
    return efficiency_classes.count(max(efficiency_classes, default=0))


if sys.platform == "darwin":

    def _sysctl(name: str) -> int:
        value = ctypes.c_int32()
        size = ctypes.c_size_t(ctypes.sizeof(value))
        ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t())
        return value.value


if sys.platform == "win32":

    def _windows_topology() -> tuple[bytes, int]:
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
