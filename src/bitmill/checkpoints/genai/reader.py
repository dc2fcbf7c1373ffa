"""A folder for onnxruntime-genai. Its graph is read node by node, so no family needs to be known."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from bitmill.base.config import Config, ignored_settings
from bitmill.base.errors import FormatError
from bitmill.base.model_files import ModelFile
from bitmill.checkpoints.checkpoint import Checkpoint, are_equal
from bitmill.checkpoints.genai.onnx_file import OnnxFile
from bitmill.checkpoints.genai.simplifying import fix_rope_tables, unprune_head
from bitmill.graph import operations as ops
from bitmill.graph.operations import Operation, Rope, Routing, Rows
from bitmill.graph.recording import Graph
from bitmill.graph.tensors import LazyTensors
from bitmill.kernels.rowwise.activation import Activation
from bitmill.models.edits import rows_of
from bitmill.onnx.graph_view import View
from bitmill.onnx.regions.operations import (
    BiasedLayerNorm,
    Bidirectional,
    CausalConv,
    DeltaRule,
    Gather,
    GroupQuery,
    MoeNode,
    RopeTables,
    Stateful,
    TableRope,
)
from bitmill.onnx.regions.partition import Partition
from bitmill.onnx.regions.region import Region
from bitmill.onnx.tensors import qmoe
from bitmill.quant.quantized import gate_and_up_rows
from bitmill.text.files import read_text_files

CONFIG = ModelFile.GENAI_CONFIG
# What may stand outside the decoder, to find its lengths and positions. The engine knows those itself.
_BOOKKEEPING = {"ReduceSum", "Sub", "Cast", "Shape", "Gather", "Reshape", "Unsqueeze", "Squeeze", "Concat"}
_OF_GENAI = ("past_present_share_buffer", "batch_size", "chunk_size", "random_seed")


@dataclass(frozen=True, kw_only=True)
class GenaiCheckpoint(Checkpoint):
    recorded: Graph

    @property
    def is_causal(self) -> bool:
        return True

    def graph(self) -> Graph:
        return self.recorded

    def for_embedding(self) -> Checkpoint:
        raise ValueError(f"{self.source} is a model for onnxruntime-genai, which writes text. Use bitmill.load.")


def from_genai(file: OnnxFile) -> Checkpoint:
    whole = Config.read(file.path.parent / CONFIG)
    model = whole.section("model")
    search = {key: value for key, value in whole.section("search").entries.items() if key not in _OF_GENAI}
    config = Config(whole.source, {key: model.entries.get(key) for key in ("eos_token_id", "context_length")})
    text = replace(read_text_files(file.path.parent, config), generation_config=Config(whole.source, search))
    logits = model.section("decoder").section("outputs").get("logits", str, "logits")
    try:
        view = file.view()
        unprune_head(view)
        short_context = fix_rope_tables(view, wants_long="short_factor" in ignored_settings())
        context = min(config.count("context_length"), short_context or math.inf)
        translation = _Translation(str(file.path), view, logits, int(context))
    except FormatError:
        raise
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, RecursionError) as error:
        raise FormatError(f"{file.path} is damaged: {error}") from None
    tensors: LazyTensors = {name: partial(_blaming, file, name, read) for name, read in translation.tensors.items()}
    loaded = dict(file.entries)
    return GenaiCheckpoint(str(file.path), config, text, tensors, file, loaded, True, recorded=translation.graph)


def _blaming(file: OnnxFile, name: str, read: Any) -> Any:
    try:
        return read()
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise FormatError(f"{file.path}: the tensor for {name} is damaged: {error}") from None


class _Translation:
    def __init__(self, source: str, view: View, logits: str, context: int) -> None:
        self.tensors: LazyTensors = {}
        self._source = source
        self._view = view
        self._region = region = self._decoder(logits)
        self._ropes: dict[tuple[RopeTables, int], Rope] = {}
        self._context = context
        found = region.operations([region.values[logits].rows], always=Stateful)
        first = found[0]
        if not isinstance(first, Gather) or sum(isinstance(each, Gather) for each in found) > 1:
            raise self._refuse("it does not start with one embedding")
        self._table = region.matrices[first.table]
        operations = list(map(self._ours, found))
        self.graph = graph = region.graph
        graph.source = source
        graph.vocabulary = self.tensors["embedding"]().shape[0]  # type: ignore[union-attr]
        graph.hidden_size = first.output.columns
        graph.context = self._context
        graph.predicts = True
        graph.stages = list(_stages(operations))
        if len(graph.stages) < 3 or graph.head is None or graph.output is not region.values[logits].rows:
            raise self._refuse("it is not layers of attention on one residual stream, and then a head")
        if graph.output.columns != graph.vocabulary:
            raise self._refuse("its head and its embedding differ in their tokens")

    def _decoder(self, logits: str) -> Region:
        partition = Partition(self._view, takes_float_tables=True)
        for node, reason in partition.reasons.items():
            if node.operator not in _BOOKKEEPING or node.domain:
                raise self._refuse(f"it has the {node.operator} node {node.name!r}, and {reason}")
        if len(partition.regions) != 1 or logits not in partition.regions[0].values:
            raise self._refuse("its logits do not come straight from its layers")
        return partition.regions[0]

    def _refuse(self, problem: str) -> FormatError:
        advice = "Run it in onnxruntime-genai, with bitmill.onnx.write_library."
        return FormatError(f"{self._source} cannot be loaded: {problem}. {advice}")

    def _ours(self, operation: Operation) -> Operation:
        constants = self._view.constants
        ends = (operation.inputs, operation.output)
        match operation:
            case Gather():
                self.tensors["embedding"] = self._table.read
                return ops.Embed(*ends, "embedding", 1)
            case ops.MatMul(weights=name):
                matrix = self._region.matrices[name]
                if not matrix.bias and self._is_the_embedding(matrix.read, operation.output.columns):
                    return replace(operation, weights="embedding")
                self.tensors[name] = matrix.read
                self.tensors |= {f"{name}_bias": constants[matrix.bias]} if matrix.bias else {}
            case ops.RmsNorm(weights=str(name)):
                self.tensors[f"norm {name}"] = constants[name]
                return replace(operation, weights=f"norm {name}")
            case TableRope(interleaved=False) if operation.angles.cosines in constants:  # M-RoPE's axes agree in text.
                return ops.ApplyRope(*ends, self._rope(operation.angles, operation.head_size))
            case GroupQuery(softcap=0, sinks=sinks):
                self.tensors |= {f"sinks {sinks}": constants[sinks]} if sinks else {}
                return ops.Attention(
                    *ends, operation.heads, operation.scale, operation.window, sinks and f"sinks {sinks}"
                )
            case MoeNode():
                return self._experts(operation)
            case CausalConv(weights=name, bias=bias):
                self.tensors[f"convolution {name}"] = lambda: constants[name]()[:, 0]
                self.tensors |= {f"convolution {name}_bias": constants[bias]} if bias else {}
                return ops.Convolve(*ends, f"convolution {name}", operation.shape[1] + 1, 1, operation.function)
            case DeltaRule(A=A, dt_bias=dt_bias):
                self.tensors |= {f"scan {name}": constants[name] for name in (A, dt_bias)}
                return ops.Scan(*ends, operation.heads, f"scan {A}", f"scan {dt_bias}", None, (0, math.inf))
            case TableRope() | GroupQuery():
                raise self._refuse("its attention has a softcap, or RoPE that is interleaved or fed at run time")
            case BiasedLayerNorm() | Bidirectional():
                raise self._refuse("it has an encoder's layers")
        return operation

    def _is_the_embedding(self, read: Any, outputs: int) -> bool:
        if outputs != len(self._view.constants[self._table.node.inputs[0]]()):
            return False
        return are_equal(read(), self._table.read())

    def _rope(self, angles: RopeTables, head_size: int) -> Rope:
        """Position 1 gives the frequencies, and other positions must agree."""
        if (angles, head_size) not in self._ropes:
            cosines, sines = (self._view.constants[name]() for name in (angles.cosines, angles.sines))
            frequencies = np.array(list(map(math.atan2, sines[1].tolist(), cosines[1].tolist())), np.float32)
            amplitude = float(cosines[0, 0])
            positions = np.geomspace(1, len(cosines), 64).astype(int) - 1
            angles_by_position = np.outer(positions, frequencies.astype(float))
            found = (cosines[positions] + 1j * sines[positions]) / amplitude
            if not (abs(found - np.exp(1j * angles_by_position)) < 1e-5 + 1e-6 * angles_by_position).all():
                raise self._refuse(f"the angles in {angles.cosines} do not grow evenly with the position")
            self._context = min(self._context, len(cosines))
            self._ropes[angles, head_size] = Rope(head_size, tuple(frequencies.tolist()), amplitude)
        return self._ropes[angles, head_size]

    def _experts(self, mixture: MoeNode) -> Operation:
        settings = mixture.attributes
        fusion = settings.get("swiglu_fusion")
        is_plain = not any(
            map(settings.get, ("use_sparse_mixer", "swiglu_limit_after_activation", "swiglu_interleaved"))
        )
        has_others = any(role.startswith("fc3") or role in qmoe.FP8_INPUTS for role in mixture.constants)
        if settings.get("activation_type") != "swiglu" or fusion not in (1, 2) or not is_plain or has_others:
            raise self._refuse(f"the experts of {mixture.node.name!r} are not a fused SwiGLU")

        def read(fc: str, half: int | None, *, is_bias: bool) -> Any:
            node = settings | {role: self._view.constants[name]() for role, name in mixture.constants.items()}
            is_float = is_bias or mixture.node.operator == "MoE"
            whole = (
                node[f"{fc}_experts_{'bias' if is_bias else 'weights'}"] if is_float else qmoe.read_projection(node, fc)
            )
            if half is None:
                return whole
            return rows_of(whole, gate_and_up_rows(whole.shape[1], interleaved=fusion == 1)[half])

        stem = f"experts {len(self.tensors)}"
        for part, fc, half in (("gate", "fc1", 0), ("up", "fc1", 1), ("down", "fc2", None)):
            self.tensors[f"{stem}.{part}"] = partial(read, fc, half, is_bias=False)
            if f"{fc}_experts_bias" in mixture.constants:
                self.tensors[f"{stem}.{part}_bias"] = partial(read, fc, half, is_bias=True)
        shape = {"activation_alpha": 1.0, "activation_beta": 0.0, "swiglu_limit": math.inf}
        activation = Activation("swiglu", *(float(settings.get(name, default)) for name, default in shape.items()))
        routing = Routing(int(settings.get("k", 1)), qmoe.normalizes(settings | mixture.constants))
        if mixture.by_sigmoids:
            routing = replace(routing, scoring="sigmoid")
        bias = mixture.bias and f"{stem}.selection"
        self.tensors |= {bias: self._view.constants[mixture.bias]} if bias and mixture.bias else {}
        return ops.Experts(mixture.inputs, mixture.output, stem, activation, routing, True, bias, None)


def _stages(operations: list[Operation]) -> Iterator[list[Operation]]:
    """A layer ends at the last point before the next one's attention or state where only the residual stream lives."""
    last_read: dict[Rows, int] = {rows: index for index, each in enumerate(operations) for rows in each.inputs}
    start = stream_end = latest = 0
    for index, operation in enumerate(operations):
        if isinstance(operation, ops.Attention | ops.Recurrent) and stream_end > start:
            yield operations[start:stream_end]
            start = stream_end
        if latest <= index and (not start or isinstance(operation, ops.Add)):
            stream_end = index + 1
        latest = max(latest, last_read.get(operation.output, 0))
    yield from filter(None, (operations[start:stream_end], operations[stream_end:]))
