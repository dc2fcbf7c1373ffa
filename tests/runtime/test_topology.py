"""Real machines, as their systems describe them. The descriptions are written from their published layouts."""

import struct

import pytest
from support import lay_out

from bitmill.runtime.topology import of_linux, of_macos, of_windows


def cpus(name, values):
    return {f"sys/devices/system/cpu/cpu{cpu}/{name}": f"{value}\n" for cpu, value in enumerate(values)}


def siblings(values):
    return cpus("topology/thread_siblings_list", values)


def nodes(*lists):
    return {f"sys/devices/system/node/node{node}/cpulist": f"{text}\n" for node, text in enumerate(lists)}


def intel(performance, efficiency, threads_per_core=2):
    """Linux numbers the performance cores first, with the two threads of each side by side."""
    first = performance * threads_per_core
    pairs = [f"{cpu & ~1}-{cpu | 1}" for cpu in range(first)] if threads_per_core == 2 else range(first)
    total = first + efficiency
    kinds = {"sys/devices/cpu_core/cpus": f"0-{first - 1}\n", "sys/devices/cpu_atom/cpus": f"{first}-{total - 1}\n"}
    return siblings([*pairs, *range(first, total)]) | kinds | nodes(f"0-{total - 1}")


def arm(*capacities):
    return siblings(range(len(capacities))) | cpus("cpu_capacity", capacities)


def quota(text):
    return {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": text}


# Two EPYC 7543. The second threads of all 64 cores come after their first ones.
EPYC = siblings([f"{core},{core + 64}" for core in range(64)] * 2) | nodes("0-31,64-95", "32-63,96-127")
# Each: its files, the CPUs allowed, the threads for prefill, those to try for decode, and the NUMA nodes.
LINUX = {
    "no description": ({}, range(8), 8, [8], 0),
    "Core i7-1355U": (intel(2, 8), range(12), 10, [2, 10], 0),
    "Core i7-1355U, on three efficiency cores": (intel(2, 8), [5, 6, 7], 3, [3], 0),
    "Core i9-13900K": (intel(8, 16), range(32), 24, [8, 24], 0),
    "Core Ultra 7 258V": (intel(4, 4, threads_per_core=1), range(8), 8, [4, 8], 0),
    "Snapdragon X Elite": (arm(*[1024] * 12), range(12), 12, [12, 6], 0),
    "Graviton 3": (arm(*[1024] * 64) | nodes("0-63"), range(64), 64, [64, 32], 0),
    "Graviton 4, two sockets": (arm(*[1024] * 192) | nodes("0-95", "96-191"), range(192), 192, [192, 96], 2),
    "RK3588": (arm(*[414] * 4, *[1024] * 4), range(8), 4, [4], 0),
    "EPYC": (EPYC, range(128), 64, [64, 32], 2),
    "EPYC, on one socket": (EPYC, [*range(32), *range(64, 96)], 32, [32, 16], 0),
    "EPYC, mostly on one socket": (EPYC, range(34), 34, [34, 17], 0),
    "EPYC, with a quota of 2.5": (EPYC | quota("250000 100000\n"), range(128), 2, [2], 2),
    "EPYC, with a quota of 9": (EPYC | quota("900000 100000\n"), range(128), 8, [8], 2),
}


@pytest.mark.parametrize("name", LINUX)
def test_linux(name, tmp_path):
    files, allowed, *expected = LINUX[name]
    found = of_linux(set(allowed), lay_out(tmp_path, files))
    assert [found.prefill_threads, found.decode_threads, len(found.nodes)] == expected


def test_a_node_has_both_threads_of_its_cores_and_a_quota_leaves_none_spare(tmp_path):
    whole = of_linux(set(range(128)), lay_out(tmp_path, EPYC))
    assert whole.nodes[1] == {*range(32, 64), *range(96, 128)} and whole.has_spare_cpu(64)
    assert not of_linux(set(range(128)), lay_out(tmp_path, quota("250000 100000\n"))).has_spare_cpu(2)


APPLE = {
    "M1": ({"Performance": 4, "Efficiency": 4}, 8, [4, 8]),
    "M1 Max": ({"Performance": 8, "Efficiency": 2}, 10, [8, 10]),
    "M2 Ultra": ({"Performance": 16, "Efficiency": 8}, 24, [16, 24, 8]),
    "M3 Pro": ({"Performance": 6, "Efficiency": 6}, 12, [6, 12]),
    "M4": ({"Performance": 4, "Efficiency": 6}, 10, [4, 10]),
    "M5": ({"Super": 4, "Efficiency": 6}, 10, [4, 10]),
    "M5 Max": ({"Super": 6, "Performance": 12}, 18, [18, 9]),
}


@pytest.mark.parametrize("name", APPLE)
def test_macos(name):
    levels, *expected = APPLE[name]
    numbers = {"hw.nperflevels": len(levels)} | dict.fromkeys(("hw.physicalcpu", "hw.logicalcpu"), sum(levels.values()))
    numbers |= {f"hw.perflevel{level}.physicalcpu": count for level, count in enumerate(levels.values())}
    values = {key: struct.pack("<i", number) for key, number in numbers.items()}
    values |= {f"hw.perflevel{level}.name": f"{kind}\0".encode() for level, kind in enumerate(levels)}
    found = of_macos(values.__getitem__)
    assert [found.prefill_threads, found.decode_threads] == expected


def test_windows():
    cores = [(1, 0b11), (1, 0b1100), (0, 0b10000), (0, 0b100000), (0, 0b1000000)]
    records = b"".join(struct.pack("<IIBB20xHQH6x", 0, 48, 0, speed, 1, threads, 0) for speed, threads in cores)
    found = [of_windows(records, affinity).decode_threads for affinity in (0, 0b10001, 0b1110000)]
    assert found == [[2, 5], [1, 2], [3]]
