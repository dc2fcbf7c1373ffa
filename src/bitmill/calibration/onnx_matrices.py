"""Quantizes the matrices of any ONNX model, and leaves the rest of its graph as it is."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from bitmill.base import atomic, checks
from bitmill.base.progress import Progress
from bitmill.calibration.grids.stock import StockGrid
from bitmill.calibration.passes.nearest import on_grid
from bitmill.calibration.quantize_options import PathLike, QuantizeOptions
from bitmill.calibration.report import Report
from bitmill.checkpoints import exporter, recipe
from bitmill.checkpoints.genai import external_data
from bitmill.checkpoints.genai.external_data import data_path, graphs_in
from bitmill.checkpoints.genai.graph_writer import INT8_ACTIVATIONS, MICROSOFT
from bitmill.checkpoints.genai.onnx_file import OnnxFile
from bitmill.onnx.graph_view import FLOAT16, FLOAT32
from bitmill.onnx.tensors.nbits import write_nbits

_BLOCKS = {2: 32, 4: 32, 8: 64}  # By width.
_SHORTEST_SIDE = 32  # A narrower matrix, such as a classifier, costs little in floats.


class _Product(NamedTuple):
    node: Any
    weights: Any
    is_by_output: bool  # Whether the tensor's rows are the outputs.


def is_onnx_file(name: PathLike) -> bool:
    return Path(name).suffix.lower() == ".onnx" and os.path.isfile(Path(name).expanduser())  # noqa: PTH113 (a long name)


def quantize_onnx(
    file: OnnxFile, output: Path, choices: QuantizeOptions, overwrite: bool, progress: Progress
) -> Report:
    paths = [data_path(output), output]
    _check(file, paths, choices)
    exporter.check_free(paths, overwrite=overwrite)
    graphs = list(graphs_in(file.model.graph))
    if not (products := list(_products(graphs))):
        problem = "is quantized already" if file.entries else "has no MatMul or Gemm with a constant matrix of floats"
        raise ValueError(f"{file.path} {problem}. Run it as it is, or start from the float model.")
    has_cache = any("past" in each.name for each in graphs[0].input)
    bits = int(choices.bits or (recipe.DEFAULT_BITS if has_cache else recipe.ENCODER_BITS))
    recipe.warn_if_ruinous(bits)
    weights = sum(math.prod(tensor.dims) for _, tensor in _constants(graphs))
    output.parent.mkdir(parents=True, exist_ok=True)
    with atomic.staging(output.parent, output.name) as folder:
        staged = folder / output.name
        with data_path(staged).open("wb") as data:
            rewriter = _Rewriter(file, bits, data)
            for done, product in enumerate(products, 1):
                rewriter.replace(product)
                progress("Quantizing", done, len(products))
            rewriter.finish(graphs)
        staged.write_bytes(file.model.SerializeToString())
        exporter.check_free(paths, overwrite=overwrite)
        external_data.install(staged, output)
    inline = sum(len(tensor.raw_data) for graph in graphs for tensor in graph.initializer)
    return Report(sum(path.stat().st_size for path in paths), 8 * (paths[0].stat().st_size + inline) / weights)


def _check(file: OnnxFile, paths: list[Path], choices: QuantizeOptions) -> None:
    if paths[-1].suffix.lower() != ".onnx":
        raise ValueError(f"An ONNX model is quantized into another. Give a name that ends in .onnx, not {paths[-1]}.")
    if choices.is_calibrated:
        raise ValueError("An ONNX model can only be rounded to nearest. Give --bits, or calibrate the original model.")
    if choices.bits not in (None, *_BLOCKS):
        raise ValueError(f"A .onnx file takes bits of {', '.join(map(str, _BLOCKS))}, not {choices.bits!r}.")
    if own := {path.resolve() for path in paths} & {path.resolve() for path in file.all_files()}:
        raise FileExistsError(f"{min(own)} is part of the float model. Choose another name.")


def _constants(graphs: list[Any]) -> Iterator[tuple[str, Any]]:
    for graph in graphs:
        yield from ((tensor.name, tensor) for tensor in graph.initializer)
        yield from ((node.output[0], node.attribute[0].t) for node in graph.node if node.op_type == "Constant")


def _products(graphs: list[Any]) -> Iterator[_Product]:
    """A name that two graphs give to different tensors is left alone."""
    nodes = [node for graph in graphs for node in graph.node]
    constants: dict[str, Any] = {}
    for name, tensor in _constants(graphs):
        constants[name] = None if name in constants else tensor
    constants |= dict.fromkeys(each.name for graph in graphs for each in graph.input)  # A run may replace these.
    makers = {name: node for node in nodes for name in node.output}
    routers = {_before_reshaping(makers, node.input[1]) for node in nodes if node.op_type in ("MoE", "QMoE")}
    for node in nodes:
        if node.op_type not in ("MatMul", "Gemm") or node.domain or node.output[0] in routers:
            continue
        settings = {each.name: each.f or each.i for each in node.attribute}
        name = node.input[1]
        is_by_output = bool(settings.get("transB"))
        if name in makers and makers[name].op_type == "Transpose" and _swaps_axes(makers[name]):  # A tied head.
            name = makers[name].input[0]
            is_by_output = not is_by_output
        tensor = constants.get(name)
        if tensor is None or tensor.data_type not in (FLOAT32, FLOAT16) or len(tensor.dims) != 2:
            continue
        is_plain = not settings.get("transA") and settings.get("alpha", 1) == settings.get("beta", 1) == 1
        shapes = [list(getattr(constants.get(bias), "dims", ())) for bias in node.input[2:] if bias]
        if is_plain and min(tensor.dims) >= _SHORTEST_SIDE and shapes in ([], [[tensor.dims[not is_by_output]]]):
            yield _Product(node, tensor, is_by_output)


def _before_reshaping(makers: dict[str, Any], name: str) -> str:
    maker = makers.get(name)
    return str(maker.input[0]) if maker is not None and maker.op_type in ("Reshape", "Flatten") else name


def _swaps_axes(transpose: Any) -> bool:
    return all(list(each.ints) == [1, 0] for each in transpose.attribute)


class _Rewriter:
    """It changes the file's model in memory, and holds one matrix at a time."""

    def __init__(self, file: OnnxFile, bits: int, data: BinaryIO) -> None:
        self._file = file
        self._bits = bits
        self._data = data
        self._made: dict[tuple[int, bool], list[Any]] = {}  # Several nodes may share a matrix.
        self._replaced: set[str] = set()

    def replace(self, product: _Product) -> None:
        from onnx import helper

        node, tensor, is_by_output = product
        outputs, inputs = tensor.dims if is_by_output else reversed(tensor.dims)
        if (key := (id(tensor), is_by_output)) not in self._made:
            self._made[key] = self._rounded(product)
        x, weights, *bias = filter(None, node.input)
        operands = [x, *(each.name for each in self._made[key]), *(["", "", *bias] if bias else [])]
        shape = {"N": outputs, "K": inputs, "bits": self._bits, "block_size": _BLOCKS[self._bits]}
        settings: dict[str, Any] = {"domain": MICROSOFT, "accuracy_level": INT8_ACTIVATIONS, **shape}
        node.CopyFrom(helper.make_node("MatMulNBits", operands, node.output, node.name, **settings))
        self._replaced.add(weights)

    def _rounded(self, product: _Product) -> list[Any]:
        """Returns the tensors of its codes and its scales."""
        from onnx import numpy_helper

        name = product.node.input[1]
        stored = self._file.array(product.weights)
        floats = checks.finite_float32(name, stored if product.is_by_output else stored.T)
        block = _BLOCKS[self._bits]
        padded = np.pad(floats, [(0, 0), (0, -floats.shape[1] % block)])
        arrays = write_nbits(on_grid(padded, StockGrid(self._bits, block, 8 * stored.itemsize)))
        arrays["scales"] = arrays["scales"].astype(stored.dtype)
        stem = f"{name}.q{self._bits}.{len(self._made)}"
        tensors = (numpy_helper.from_array(array, f"{stem}.{role}") for role, array in arrays.items())
        return [external_data.move_out(each, self._data) for each in tensors]

    def finish(self, graphs: list[Any]) -> None:
        """Drops the floats that nothing reads any more, and brings the other tensors into the new files."""
        from onnx import helper

        for _ in range(2):  # A Transpose goes first, and then its input.
            read = {name for graph in graphs for node in graph.node for name in node.input}
            unread = self._replaced - read - {each.name for graph in graphs for each in graph.output}
            for graph in graphs:
                makers = [index for index, node in enumerate(graph.node) if unread.intersection(node.output)]
                for index in reversed(makers):
                    self._replaced.update(graph.node.pop(index).input)
                for index in reversed([i for i, tensor in enumerate(graph.initializer) if tensor.name in unread]):
                    del graph.initializer[index]
        for graph in graphs:
            for tensor in graph.initializer:
                external_data.move_out(self._file.inlined(tensor), self._data)
            for attribute in (each for node in graph.node for each in node.attribute if each.HasField("t")):
                self._file.inlined(attribute.t)
        graphs[0].initializer.extend(tensor for made in self._made.values() for tensor in made)
        model = self._file.model
        if all(each.domain != MICROSOFT for each in model.opset_import):
            model.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
        model.ir_version = max(model.ir_version, 4)  # Before that, every initializer was also an input.
