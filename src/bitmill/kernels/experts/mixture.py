"""The step of a mixture of experts.

    y[t] = sum over slots s of  weight[t, s] * down_e(activation(gate_e(x[t]), up_e(x[t]))),  e = expert[t, s]

A (token, slot) is a "pair". Pairs are sorted by expert, so that each expert's matrix is read once for
all its tokens. Tasks are parts of matrices, so even one token with one expert keeps every thread busy.
A task takes the same columns of gate and up, and goes on to activate them and pack them for down.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from bitmill.kernels.experts.offload import Exchange, Offload, each_wave
from bitmill.kernels.matmul import shares
from bitmill.kernels.matmul.layout import LARGEST_GROUP, TILE
from bitmill.kernels.matmul.packed import Packed
from bitmill.kernels.matmul.records import MatrixRecord, Product
from bitmill.kernels.matmul.shared_input import InputCall, SharedInput, pack_x_rows, shared_input
from bitmill.kernels.rowwise.activation import Activation, Swiglu, activate
from bitmill.kernels.vectors import each_vector
from bitmill.runtime.calls import RowsOf, each_row, parallel, parallel_rows
from bitmill.runtime.places import Place, WholeRows
from bitmill.runtime.plan import STREAMING_ROWS, whole_lines
from bitmill.runtime.rowwise import Chain, Range
from bitmill.runtime.step import Epilogue, Step
from bitmill.simd import jit
from bitmill.simd.builder import Builder
from bitmill.simd.records import CACHE_LINE, Field, Memory, Record
from bitmill.simd.types import BYTES, F32, I32, I64
from bitmill.simd.values import Value

_TASKS_PER_THREAD = 8  # With many rows, at least.
_ROWS_PER_READ = 8  # Reading and unpacking weights takes about as long as multiplying so many rows by them.
_SUMMED_AT_ONCE = 64  # Columns.


@dataclass(frozen=True, eq=False)
class Mixture:
    """Each projection is its experts in order, in as many stacks as they have encodings."""

    gate: Sequence[Packed]  # Empty if ungated.
    up: Sequence[Packed]
    down: Sequence[Packed]
    activation: Activation
    offload: Offload | None = None  # Without one, all are in memory.

    @cached_property
    def experts(self) -> int:
        return sum(map(len, self.up))

    @cached_property
    def hidden_size(self) -> int:
        return self.up[0].inputs

    @property
    def stacks(self) -> list[Packed]:
        return [*self.gate, *self.up, *self.down]

    def step(self, x: Place, experts: WholeRows, weights: Place, y: Place) -> Step:
        """`experts` and `weights` have a column for each slot."""
        k = experts.width
        first, packed_x_bytes = shared_input([*self.gate, *self.up])
        projections = 2 if self.gate else 1
        intermediate = self.up[0].outputs
        sizes = {
            "intermediate_bytes": whole_lines(4 * intermediate * projections) | CACHE_LINE,
            "packed_intermediate_bytes": max(stack.packed_x_bytes for stack in self.down),
            "result_bytes": whole_lines(4 * self.hidden_size) | CACHE_LINE,
        }
        settings = _Settings.fill(
            experts=self.experts,
            k=k,
            first=first,
            down=Memory.join(stack.matrices() for stack in self.down),
            activation=self.activation.record(),
            packs_in_parts=all(stack.packed_span_bytes for stack in self.down),
            **(self.offload._asdict() if self.offload else {}),
            **sizes,
        )
        return Step(
            jit.native(mix, self.activation.name, bool(self.gate)),
            settings,
            _Call.bind(x=x, experts=experts, weights=weights, y=y),
            scratch_per_row=packed_x_bytes + k * (sum(sizes.values()) + 3 * I32.nbytes),
            fixed_scratch=(3 * self.experts + 1) * I32.nbytes,
            work_per_row=k * (projections + 1) * self.up[0].work_per_row,
            prologue=(),
            epilogues=[Epilogue([y])],
        )


class _Call(InputCall):
    experts = RowsOf(I32)
    weights = RowsOf(F32)
    y = RowsOf(F32)


class _Settings(Record):
    experts = Field()
    k = Field()
    first = Field(BYTES)  # A `SharedInput`: every expert's gate, and then every expert's up.
    down = Field(BYTES)
    activation = Field(BYTES)
    intermediate_bytes = Field()  # These three are per pair.
    packed_intermediate_bytes = Field()
    result_bytes = Field()
    packs_in_parts = Field()  # Whether the task that computes some intermediate columns can also pack them.
    exchange = Field(BYTES)  # These three are an `Offload`, or else null.
    layer = Field()
    displacements = Field(I64.pointer)


class _Work:
    """The settings, and the parts of scratch memory. A "place" is a pair's index once sorted."""

    def __init__(self, call: _Call) -> None:
        self.job = job = _Settings(call.settings)
        self.first = SharedInput(job.first)
        self.pairs = call.rows * job.k
        self.packed_x = call.scratch
        self._intermediate = self.packed_x + call.rows * self.first.packed_x_bytes
        self.packed_intermediate = self._intermediate + self.pairs * job.intermediate_bytes
        self._results = self.packed_intermediate + self.pairs * job.packed_intermediate_bytes
        self.token_at = (self._results + self.pairs * job.result_bytes).view(I32)
        self.expert_at = self.token_at + self.pairs
        self.place_of = self.expert_at + self.pairs
        self.busy_experts = self.place_of + self.pairs
        self.next_place = self.busy_experts + job.experts
        self.first_place = self.next_place + job.experts

    def intermediate(self, place: Value) -> Value:
        return (self._intermediate + place * self.job.intermediate_bytes).view(F32)

    def packed(self, place: Value) -> Value:
        return self.packed_intermediate + place * self.job.packed_intermediate_bytes

    def places(self, expert: Value) -> Range:
        return self.first_place[expert].to(I64), self.first_place[expert + 1].to(I64)

    def cost(self, expert: Value) -> Value:
        """Returns the time of one of its tiles, in that of one row."""
        first, stop = self.places(expert)
        return stop - first + _ROWS_PER_READ

    def result(self, place: Value) -> Value:
        return (self._results + place * self.job.result_bytes).view(F32)


def mix(b: Builder, activation: str, gated: bool) -> None:
    call = _Call.parameter(b)
    work = _Work(call)
    job = work.job
    down = MatrixRecord(job.down)
    pack_x_rows(b, call, work.first)  # Its prologue may be the routing.
    busy = _sort_pairs(b, work, call.experts[0])
    with each_wave(b, call, Exchange(job.exchange), job.layer, work.busy_experts, busy, work.first_place) as wave:
        rows = work.pairs.ceil_div(busy)
        with _each_share(b, call, wave, rows, 1 + gated, is_down=False) as (task, own, expert, tiles):
            with task.loop(0, 1 + gated) as projection:
                _project_up(task, own, expert, projection, tiles)
            with task.when(own.job.packs_in_parts.ne(0)), task.loop(*own.places(expert)) as place:
                _activate(task, own, activation, gated, place, (tiles[0] * TILE, tiles[1] * TILE))
        with b.when(job.packs_in_parts.eq(0)):
            _activate_whole_rows(b, call, activation, gated, wave, rows)
        with _each_share(b, call, wave, rows, 1, is_down=True) as (task, own, expert, tiles):
            _project_down(task, own, expert, tiles)
    each_row(b, call, call.rows, down.outputs * job.k // 2 + Chain(call.epilogues).cost, _sum_experts)


def _sort_pairs(b: Builder, work: _Work, chosen: Value) -> Value:
    """A counting sort. Returns how many experts have tokens."""
    experts = work.job.experts
    k = work.job.k
    busy = b.variable(0)
    with b.loop(0, experts + 1) as e:
        work.first_place[e] = 0
    with b.loop(0, work.pairs) as pair:
        work.first_place[chosen[pair] + 1] += 1
    with b.loop(0, experts) as e:
        with b.when(work.first_place[e + 1] > 0):
            work.busy_experts[busy.value] = e.to(I32)
            busy.value += 1
        work.next_place[e] = work.first_place[e]
        work.first_place[e + 1] += work.first_place[e]
    with b.loop(0, work.pairs) as pair:
        expert = chosen[pair]
        place = work.next_place[expert]
        work.next_place[expert] = place + 1
        work.place_of[pair] = place
        work.token_at[place] = (pair // k).to(I32)
        work.expert_at[place] = expert
    return busy.value


@contextmanager
def _each_share(
    b: Builder, call: _Call, wave: tuple[Value, Value], rows: Value, projections: int, *, is_down: bool
) -> Iterator[tuple[Builder, _Work, Value, Range]]:
    """Runs its body in parallel, for ranges of tiles of each of the wave's experts, which have about so many rows.

    Routing is uneven, so tasks get equal costs and not equal tiles. Experts are in the order of their memory,
    so a NUMA node's part of them is mostly its own.
    """
    work = _Work(call)
    experts, count = wave
    typical = MatrixRecord(work.job.down if is_down else work.first.matrices)
    unit = shares.whole_panels(call, b.constant(I64, 1 if is_down else LARGEST_GROUP // TILE))
    nbytes = typical.tiles * typical.tile_bytes * projections
    tasks_per_thread = (call.rows <= STREAMING_ROWS).select(1, _TASKS_PER_THREAD)
    wanted_parts = (call.threads > 1).select(call.threads * tasks_per_thread, 1).ceil_div(count)
    parts = shares.column_parts(typical.tiles.ceil_div(unit), nbytes, rows, wanted_parts)
    is_tapered = shares.is_tapered(call, count * nbytes)
    tasks = is_tapered.select(shares.tapered_tasks(call), (count * parts).ceil_div(call.nodes))
    unit = (~is_tapered & parts.eq(1)).select(
        typical.tiles, unit
    )  # A matrix that need not be cut streams better whole.
    units = typical.tiles.ceil_div(unit)
    total_cost = b.variable(0)
    with b.loop(0, count) as index:
        total_cost.value += units * work.cost(experts[index].to(I64))
    known = (experts, count, total_cost.value, units, unit, typical.tiles, tasks, is_tapered)
    with parallel(b, call, tasks * call.nodes, *known, is_last=is_down) as (b, call, task, copies):
        experts, count, total, units, unit, tiles, tasks, is_tapered = copies
        work = _Work(call)
        on_node = shares.share_of_node(call, total, task % tasks, tasks, is_tapered)
        start, end = ((task // tasks * total + bound) // call.nodes for bound in on_node)
        earlier = b.variable(0)
        with b.loop(0, count) as index:
            expert = experts[index].to(I64)
            cost = work.cost(expert)
            bounds = [(bound - earlier.value).max(0).min(units * cost) for bound in (start, end)]
            earlier.value += units * cost
            with b.when(bounds[0] < bounds[1]):
                first, stop = (((bound + cost // 2) // cost * unit).min(tiles) for bound in bounds)
                with b.when(first < stop):
                    yield b, work, expert, (first, stop)


def _project_up(b: Builder, work: _Work, expert: Value, projection: Value, tiles: Range) -> None:
    """Multiplies by the expert's gate or up."""
    job = work.job
    matrix = MatrixRecord(work.first.matrices, projection * job.experts + expert)
    place, _ = work.places(expert)
    product = Product.on_stack(
        b,
        packed_x=work.packed_x + matrix.packed_x_offset,
        packed_x_stride=work.first.packed_x_bytes,
        row_list=work.token_at + place,
        output=work.intermediate(place) + projection * matrix.outputs,
        output_stride=job.intermediate_bytes // F32.nbytes,
    )
    _multiply(b, work, matrix, expert, tiles, product)


def _project_down(b: Builder, work: _Work, expert: Value, tiles: Range) -> None:
    job = work.job
    place, _ = work.places(expert)
    product = Product.on_stack(
        b,
        packed_x=work.packed(place),
        packed_x_stride=job.packed_intermediate_bytes,
        row_list=0,
        output=work.result(place),
        output_stride=job.result_bytes // F32.nbytes,
    )
    _multiply(b, work, MatrixRecord(job.down, expert), expert, tiles, product)


def _multiply(b: Builder, work: _Work, matrix: MatrixRecord, expert: Value, tiles: Range, product: Product) -> None:
    first, stop = work.places(expert)
    product.rows = stop - first
    product.first_tile, product.stop_tile = tiles
    product.matrix = matrix.address
    with b.when(work.job.displacements.ne(0)):
        product.matrix = matrix.changed(b, displacement=work.job.displacements[expert]).address
    matrix.multiply(product.address)


def _activate(b: Builder, work: _Work, activation: str, gated: bool, place: Value, columns: Range) -> None:
    """Activates some of a pair's intermediate columns, and packs them for down."""
    down = MatrixRecord(work.job.down, work.expert_at[place].to(I64))
    first, stop = columns
    count = stop.min(down.inputs) - first
    intermediate = work.intermediate(place) + first
    gate, up = (intermediate, intermediate + down.inputs) if gated else (None, intermediate)
    activate(b, activation, Swiglu(work.job.activation), gate, up, intermediate, count)
    part = down.changed(b, inputs=count, padded_inputs=(stop < down.inputs).select(stop, down.padded_inputs) - first)
    down.pack_x(part.address, intermediate, work.packed(place) + first // LARGEST_GROUP * down.packed_span_bytes)


def _activate_whole_rows(
    b: Builder, call: _Call, activation: str, gated: bool, wave: tuple[Value, Value], rows: Value
) -> None:
    experts, count = wave
    inputs = MatrixRecord(_Settings(call.settings).down).inputs
    with parallel_rows(b, call, count, rows * inputs * 4, experts, inputs) as (b, call, index, (experts, inputs)):
        work = _Work(call)
        with b.loop(*work.places(experts[index].to(I64))) as place:
            _activate(b, work, activation, gated, place, (b.constant(I64, 0), inputs))


def _sum_experts(b: Builder, call: _Call, token: Value) -> None:
    """Sums a token's experts in the order of its routing, whoever shares its batch. The epilogue follows."""
    work = _Work(call)
    k = work.job.k
    weights = call.weights[token]
    places = work.place_of + token * k
    y = call.y[token]
    for i, lanes in each_vector(b, MatrixRecord(work.job.down).outputs, _SUMMED_AT_ONCE):
        total = b.variable(b.constant(F32[lanes], 0))
        with b.loop(0, k) as slot:
            result = work.result(places[slot].to(I64))
            total.value = b.target.fma((result + i).load(lanes), weights[slot], total.value)
        y[i] = total.value
    Chain(call.epilogues).run(b, call, (token, token + 1))
