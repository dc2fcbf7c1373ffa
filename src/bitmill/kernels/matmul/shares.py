"""How a product's tiles are shared out among tasks. K is never split, so no result depends on the shares.

Few rows wait for memory, and take tapering shares. Many rows take even ones. On several NUMA nodes, each node's threads
share out their own part of the tiles in the same way, which `engine/placement.py` keeps in that node's memory.
"""

from bitmill.kernels.matmul.dot import panel_tiles
from bitmill.runtime.calls import TAPER, Call, share, tapering_share, tapers
from bitmill.runtime.plan import STREAMING_ROWS
from bitmill.runtime.rowwise import Range
from bitmill.simd.values import Value

_STREAMED_BYTES = 4 << 20  # With few rows weights are read once, and longer runs stream better.
_SMALLEST_TASK = 16 << 10  # Bytes of weights times rows. Less is not worth another thread's time.


def column_parts(tiles: Value, nbytes: Value, rows: Value, threads: Value) -> Value:
    """Returns the number of tasks that tiles of so many bytes are cut into. Each helpful thread gets as many."""
    helpful_threads = (nbytes * rows // _SMALLEST_TASK).min(threads).max(1)
    task_bytes = (rows <= STREAMING_ROWS).select(_STREAMED_BYTES, rows.builder.target.tuning.task_bytes)
    tasks_per_thread = nbytes.ceil_div(task_bytes * helpful_threads)
    return (tasks_per_thread * helpful_threads).min(tiles).max(1)


def is_tapered(call: Call, nbytes: Value) -> Value:
    return (call.rows <= STREAMING_ROWS) & tapers(nbytes, call.threads)


def tapered_tasks(call: Call) -> Value:
    """Returns their number on one node."""
    return call.threads // call.nodes * len(TAPER)


def share_of_node(call: Call, total: Value, task: Value, tasks: Value, tapered: Value) -> Range:
    """Returns the share of `total` for one of a node's tasks."""
    tapering = tapering_share(total, task, call.threads // call.nodes)
    even = share(total, task, tasks)
    return tapered.select(tapering[0], even[0]), tapered.select(tapering[1], even[1])


def whole_panels(call: Call, tiles: Value) -> Value:
    """Returns the fewest tiles that are a multiple of these, and with many rows also whole panels."""
    panel = panel_tiles(tiles.builder)
    return ((call.rows <= STREAMING_ROWS) | (tiles % panel).eq(0)).select(tiles, tiles * panel)
