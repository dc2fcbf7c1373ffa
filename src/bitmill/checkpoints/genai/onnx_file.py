"""The weights of an ONNX model's MatMulNBits and QMoE nodes, by the names of their packed tensors."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill.base.errors import FormatError
from bitmill.base.files import SourceFile, file_beside
from bitmill.checkpoints.genai.constant_folding import fold_constants
from bitmill.checkpoints.tensor_file import TensorEntry, TensorFile
from bitmill.onnx.graph_view import INT4, UINT4, Node, View, packed_shape
from bitmill.onnx.tensors import nbits, qmoe
from bitmill.quant.quantized import Quantized

_MAX_MODEL_BYTES = 1 << 31  # Protobuf's own limit.


class OnnxFile(TensorFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path, [path], {})
        try:
            import onnx
            from google.protobuf.message import DecodeError
        except ImportError:
            raise ValueError("Reading ONNX files needs the onnx package: pip install 'bitmill[onnx]'.") from None
        self._onnx = onnx
        try:
            if (
                path.stat().st_size >= _MAX_MODEL_BYTES
                or not (model := onnx.load_from_string(path.read_bytes())).graph.node
            ):
                raise DecodeError("it holds no graph")
            self.model = model
            places = {
                entry.value
                for tensor in model.graph.initializer
                for entry in tensor.external_data
                if entry.key == "location"
            }
            self._external = {place: SourceFile(file_beside(path, place)) for place in places}
            for node, constants in self._nodes(model.graph, {}):
                self._add(node, constants)
        except FormatError:
            raise
        except (DecodeError, ValueError, LookupError) as error:
            raise FormatError(f"{path} is damaged or is not an ONNX model ({error}).") from None

    def view(self) -> View:
        """Returns the graph with its constants folded. From now on, `files` has those of its external data too."""
        graph = self.model.graph
        tensors: dict[str, Any] = {}
        nodes = self._plain_nodes(graph, tensors)
        places = {e.value for tensor in tensors.values() for e in tensor.external_data if e.key == "location"}
        self.files = [self.path, *(file_beside(self.path, place) for place in sorted(places))]
        types = {each.name: each.type.tensor_type.elem_type for each in graph.input}
        types |= {name: tensor.data_type for name, tensor in tensors.items()}
        constants = {name: partial(self.array, tensor) for name, tensor in tensors.items()}
        fold_constants(view := View(nodes, {**constants}, types, {each.name for each in graph.output}))
        return view

    def _plain_nodes(self, graph: Any, tensors: dict[str, Any]) -> list[Node]:
        """Puts all constants in `tensors`. An attribute that is a graph becomes the names of its outputs."""
        tensors |= {tensor.name: tensor for tensor in graph.initializer}
        nodes = []
        for node in graph.node:
            attributes = self._attributes(node)
            if node.op_type == "Constant" and attributes.keys() == {"value"}:
                tensors[node.output[0]] = attributes["value"]
                continue
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    self._plain_nodes(attribute.g, tensors)
                    attributes[attribute.name] = [each.name for each in attribute.g.output]
                elif attribute.HasField("t"):
                    attributes[attribute.name] = self.array(attribute.t)
            nodes.append(Node(node.name, node.op_type, node.domain, tuple(node.input), tuple(node.output), attributes))
        return nodes

    def _attributes(self, node: Any) -> dict[str, Any]:
        values = {attribute.name: self._onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}

    def _nodes(self, graph: Any, outer: dict[str, Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
        constants = outer | {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            for attribute in node.attribute:
                if node.op_type == "Constant" and attribute.name == "value":
                    constants[node.output[0]] = attribute.t
                if attribute.HasField("g"):
                    yield from self._nodes(attribute.g, constants)
            if node.domain == "com.microsoft" and node.op_type in ("MatMulNBits", "QMoE"):
                yield node, constants

    def _add(self, node: Any, constants: dict[str, Any]) -> None:
        roles = nbits.INPUTS if node.op_type == "MatMulNBits" else qmoe.INPUTS
        names = {
            role: name
            for role, name in zip(roles, node.input, strict=False)
            if name and role not in ("A", *qmoe.ACTIVATIONS)
        }
        if any(name not in constants for role, name in names.items() if "bias" not in role):
            return  # Its weights are fed at run time.
        attributes = self._attributes(node)
        tensors = {role: constants[name] for role, name in names.items() if name in constants}
        sizes = {role: math.prod(tensor.dims) * self._dtype(tensor).itemsize for role, tensor in tensors.items()}

        def read(convert: Callable[[dict[str, Any]], Quantized]) -> Quantized:
            return convert(attributes | {role: self.array(tensor) for role, tensor in tensors.items()})

        for role, tensor in tensors.items():
            if "bias" in role:
                self.entries[names[role]] = TensorEntry(
                    partial(self.array, tensor), self._dtype(tensor).name, sizes[role]
                )
            elif role == "B" or role.endswith("experts_weights"):
                prefix = role.removesuffix("B").removesuffix("_experts_weights")
                nbytes = sum(size for other, size in sizes.items() if other.startswith(prefix) and "bias" not in other)
                convert = partial(qmoe.read_projection, fc=prefix) if prefix else _matmul_weights
                self.entries[names[role]] = TensorEntry(partial(read, convert), node.op_type, nbytes)

    def _dtype(self, tensor: Any) -> np.dtype[Any]:
        return np.dtype(self._onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))

    def array(self, tensor: Any) -> NDArray[Any]:
        is_packed = tensor.data_type in (INT4, UINT4)
        shape = packed_shape(tensor.dims) if is_packed else tuple(tensor.dims)
        if tensor.data_location != self._onnx.TensorProto.EXTERNAL:
            if is_packed:
                return np.frombuffer(tensor.raw_data or bytes(tensor.int32_data), np.uint8).reshape(shape)
            return self._onnx.numpy_helper.to_array(tensor)
        dtype = np.dtype(np.uint8) if is_packed else self._dtype(tensor)
        if dtype.hasobject or min(tensor.dims, default=1) <= 0:
            raise ValueError(f"{tensor.name} cannot be external data.")
        return self._stored(tensor, math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)

    def inlined(self, tensor: Any) -> Any:
        """Brings any external data into the tensor, and returns it."""
        if tensor.data_location == self._onnx.TensorProto.EXTERNAL:
            lengths = [int(entry.value) for entry in tensor.external_data if entry.key == "length"]
            tensor.raw_data = (self._stored(tensor, lengths[0]) if lengths else self.array(tensor)).tobytes()
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
        return tensor

    def all_files(self) -> list[Path]:
        return [self.path, *(file.path for file in self._external.values())]

    def _stored(self, tensor: Any, nbytes: int) -> NDArray[np.uint8]:
        place = {entry.key: entry.value for entry in tensor.external_data}
        file = self._external.get(place.get("location")) or SourceFile(file_beside(self.path, place.get("location")))
        start = int(place.get("offset", 0))
        if min(start, nbytes) < 0 or start + nbytes > file.size:
            raise ValueError(f"{tensor.name} does not fit in {file.path.name}.")
        return file.read(start, nbytes)


def _matmul_weights(node: dict[str, Any]) -> Quantized:
    if node.get("weight_prepacked"):
        raise ValueError("weight_prepacked is one provider's own layout.")
    stated = {"bits": node.get("bits", 4)} | {name: node[name] for name in ("K", "N", "block_size")}
    return nbits.read_nbits(node["B"], node["scales"], node.get("zero_points"), node.get("g_idx"), **stated)
