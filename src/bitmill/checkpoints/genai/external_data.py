"""Writes an ONNX model's larger tensors to a file beside it, and puts the two in place together."""

import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from bitmill.base import atomic

_LARGEST_INLINE = 1024  # Bytes. Shapes must lie in the model's own file.
_ALIGNMENT = 64


def data_path(model: Path) -> Path:
    return model.with_name(f"{model.name}.data")


def move_out(tensor: Any, data: BinaryIO) -> Any:
    """Returns the tensor, whose content is in the file unless it is small."""
    from onnx import external_data_helper

    if (nbytes := len(tensor.raw_data)) > _LARGEST_INLINE:
        data.write(bytes(-data.tell() % _ALIGNMENT))
        external_data_helper.set_external_data(tensor, Path(data.name).name, data.tell(), nbytes)
        data.write(tensor.raw_data)
        tensor.ClearField("raw_data")
    return tensor


def graphs_in(graph: Any) -> Iterator[Any]:
    """Yields a graph, and all those inside its nodes."""
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        yield from graphs_in(attribute.g)


def install(staged: Path, path: Path) -> None:
    """A model must never meet another's data. So an old one first gives way to an interim copy of the new."""
    if path.exists():
        own_data = path.with_name(f"{path.name}.{uuid.uuid4().hex}.data")
        shutil.copyfile(data_path(staged), copy := staged.with_name(own_data.name))
        shutil.copymode(path, copy)
        atomic.install(copy, own_data)
        copy.write_bytes(_with_data_in(staged, own_data.name))
        atomic.install(copy, path)
    atomic.install(data_path(staged), data_path(path))
    atomic.install(staged, path)
    interim = re.compile(rf"{re.escape(path.name)}\.[0-9a-f]{{32}}\.data")
    for file in (file for file in path.parent.iterdir() if interim.fullmatch(file.name)):
        file.unlink()


def _with_data_in(model_file: Path, data_name: str) -> bytes:
    import onnx

    model = onnx.load_from_string(model_file.read_bytes())
    for tensor in (tensor for graph in graphs_in(model.graph) for tensor in graph.initializer):
        for entry in tensor.external_data:
            entry.value = data_name if entry.key == "location" else entry.value
    return bytes(model.SerializeToString())
