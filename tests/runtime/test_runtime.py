"""Threads, the compile cache and the environment."""

import math
import time

import numpy as np
import pytest
from support import gaussian, lay_out, random_weights, run_python

import bitmill
from bitmill.base.cgroups import cpu_quota, memory_limit

ONE_LAYER = """
    import numpy as np, bitmill
    from bitmill.simd import jit
    layer = bitmill.Linear(bitmill.quantize(np.eye(64), bits=4), kernel="float")
    assert (layer(np.arange(64.0)) == np.arange(64)).all()
    print(jit.statistics["compiled"])
"""


def test_importing_compiles_nothing_and_loads_nothing_heavy(tmp_path):
    program = """
        import sys, bitmill
        from bitmill import *
        heavy = {"ml_dtypes", "huggingface_hub", "rich", "onnx"} & set(sys.modules)
        print(sum(bitmill.simd.jit.statistics.values()), heavy)
    """
    assert run_python(program, BITMILL_CACHE_DIR=str(tmp_path)) == "0 set()"


def test_a_second_process_compiles_nothing(tmp_path):
    first, second = (int(run_python(ONE_LAYER, BITMILL_CACHE_DIR=str(tmp_path))) for _ in range(2))
    assert first > 0
    assert second == 0


def test_a_second_process_generates_no_ir(tmp_path):
    run_python(ONE_LAYER, BITMILL_CACHE_DIR=str(tmp_path))
    without = ONE_LAYER.replace("    layer =", "    jit.generate = None\n    layer =")
    assert run_python(without, BITMILL_CACHE_DIR=str(tmp_path)) == "0"


def test_many_python_threads_with_an_empty_cache(tmp_path):
    program = """
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np, bitmill
        from support import *

        def build_and_call(seed):
            rng, kernel = np.random.default_rng(seed), ["lut", "dot", "float"][seed % 3]
            weights, values = random_weights(rng, (200 + 33 * seed, 300 + 50 * seed), [2, 4][seed % 2])
            layer, x = bitmill.Linear(weights, kernel=kernel), gaussian(rng, 5 + seed, weights.shape[1])
            first = layer(x)
            return error(first, x @ values.T) < BOUNDS[kernel] and all(same_bits(layer(x), first) for _ in range(200))

        with ThreadPoolExecutor(8) as pool:
            print(all(pool.map(build_and_call, range(8))))
    """
    assert run_python(program, BITMILL_CACHE_DIR=str(tmp_path), BITMILL_NUM_THREADS="3") == "True"


def test_idle_workers_sleep():
    rng = np.random.default_rng(0)
    bitmill.set_num_threads(4)
    bitmill.Linear(random_weights(rng, (512, 512), 4)[0])(gaussian(rng, 64, 512))
    for _ in range(50):
        before = time.process_time()
        time.sleep(0.1)
        if time.process_time() - before < 0.01:
            return
    pytest.fail("the process never went quiet")


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, math.inf),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "max 100000\n"}, math.inf),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "150000 100000\n"}, 1.5),
        (
            {
                "proc/self/cgroup": "0::/pod/box\n",
                "sys/fs/cgroup/pod/cpu.max": "200000 100000\n",
                "sys/fs/cgroup/pod/box/cpu.max": "800000 100000\n",
            },
            2,
        ),
        (
            {
                "proc/self/cgroup": "5:memory:/a\n4:cpu,cpuacct:/docker/a\n",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "300000\n",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
            },
            3,
        ),
    ],
)
def test_a_containers_cpu_quota_is_found(tmp_path, files, cores):
    assert cpu_quota(lay_out(tmp_path, files)) == cores


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/user/job", {"user/job/memory.max": "4000\n", "user/memory.max": "max\n"}, 4000),
        ("0::/user/job", {"user/job/memory.max": "4000\n", "user/memory.max": "3000\n"}, 3000),
        ("0::/user/job", {"user/other/memory.max": "10\n"}, math.inf),
        ("4:cpu:/a\n5:memory:/slurm/7", {"memory/slurm/7/memory.limit_in_bytes": "5000\n"}, 5000),
        ("5:memory:/docker/a", {"memory/memory.limit_in_bytes": "6000\n"}, 6000),
    ],
)
def test_the_memory_limit_is_that_of_the_processs_own_group(tmp_path, membership, files, limit):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    assert memory_limit(lay_out(tmp_path, files | {"proc/self/cgroup": membership})) == limit


def test_the_default_thread_count_follows_affinity_and_the_environment():
    program = """
        import os, bitmill
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(bitmill.get_num_threads() if hasattr(os, "sched_setaffinity") or os.environ["BITMILL_NUM_THREADS"] else 1)
    """
    assert run_python(program, BITMILL_NUM_THREADS="") == "1"
    assert run_python(program, BITMILL_NUM_THREADS="5") == "5"
