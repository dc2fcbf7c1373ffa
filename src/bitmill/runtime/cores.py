"""How many cores this process may really use."""

import contextlib
import math
import os
from pathlib import Path


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.floor(min(allowed, cpu_quota())))


def cpu_quota(root: Path = Path("/")) -> float:
    """The tightest limit, in cores, of this process's control group and those above it."""
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return math.inf
    quota = math.inf
    for _, controllers, path in memberships:
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            with contextlib.suppress(OSError):
                limit, period = " ".join((folder / name).read_text() for name in files).split()
                if limit not in ("max", "-1"):
                    quota = min(quota, int(limit) / int(period))
    return quota
