"""A session's graph, read through ONNX Runtime's C API."""

import ctypes
import functools
import graphlib
from ctypes import byref, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill.onnx.c_api import (
    CREATE_NODE,
    FLOAT_ATTRIBUTE,
    INT_ATTRIBUTE,
    INTS_ATTRIBUTE,
    STRING_ATTRIBUTE,
    TENSOR_ATTRIBUTE,
    Api,
    OrtError,
)
from bitmill.onnx.graph_view import Node, View

_UNSUPPORTED_TYPE = 0


class SessionGraph:
    """A session's graph is valid only during the call that it was given to."""

    def __init__(self, api: Api, graph: int) -> None:
        self._api = api
        self.view = View([], {}, {}, set())
        self.view.outputs = set(self.names("Graph", "Outputs", graph))
        self.handles = {self._node(handle): handle for handle in self._list("Graph", "Nodes", graph)}
        makers = {name: node for node in self.handles for name in node.outputs if name}
        needs = {node: [makers[n] for n in (*node.inputs, *node.captured) if n in makers] for node in self.handles}
        self.view.nodes = list(graphlib.TopologicalSorter(needs).static_order())

    def names(self, owner: str, kind: str, handle: int) -> tuple[str, ...]:
        return tuple(map(self._value, self._list(owner, kind, handle)))

    def _list(self, owner: str, kind: str, handle: int) -> list[int]:
        items = (c_size_t * self._api.get(c_size_t, f"{owner}_GetNum{kind}", handle))()
        if items:
            self._api.checked(f"{owner}_Get{kind}", handle, items, len(items))
        return list(items)

    def _text(self, function: str, handle: int) -> str:
        return str(self._api.get(c_char_p, function, handle).decode(errors="surrogateescape"))

    def _node(self, handle: int) -> Node:
        name, operator, domain = (self._text(f"Node_Get{part}", handle) for part in ("Name", "OperatorType", "Domain"))
        inputs, outputs, captured = (
            self.names("Node", kind, handle) for kind in ("Inputs", "Outputs", "ImplicitInputs")
        )
        listed = self._list("Node", "Attributes", handle)
        attributes = {self._text("OpAttr_GetName", each): self._attribute(each) for each in listed}
        name = name or f"with output {outputs[0] if outputs else ''}"
        return Node(name, operator, domain, inputs, outputs, attributes, captured)

    def _attribute(self, handle: int) -> Any:
        """No operator of ours has another type of attribute, or a longer one."""
        try:
            kind = self._api.get(c_int, "OpAttr_GetType", handle)
            if kind == TENSOR_ATTRIBUTE:
                return self._tensor_attribute(handle)
            if kind not in (INT_ATTRIBUTE, INTS_ATTRIBUTE, FLOAT_ATTRIBUTE, STRING_ATTRIBUTE):
                return ...
            buffer = ctypes.create_string_buffer(64)
            size = c_size_t()
            self._api.checked("ReadOpAttr", handle, kind, buffer, len(buffer), byref(size))
        except OrtError:
            return ...
        content = buffer.raw[: size.value]
        if kind == STRING_ATTRIBUTE:
            return content.rstrip(b"\0").decode(errors="replace")
        numbers = np.frombuffer(content, np.float32 if kind == FLOAT_ATTRIBUTE else np.int64)
        return numbers.tolist() if kind == INTS_ATTRIBUTE else numbers.item()

    def _tensor_attribute(self, handle: int) -> Any:
        tensor = self._api.get(c_void_p, "OpAttr_GetTensorAttributeAsOrtValue", handle)
        try:
            return self._api.array(tensor).copy()
        except TypeError:
            return ...
        finally:
            self._api.call("ReleaseValue", tensor)

    def _value(self, handle: int) -> str:
        if not handle:
            return ""
        api = self._api
        name = self._text("GetValueInfoName", handle)
        if name and name not in self.view.types:
            info = api.get(c_void_p, "GetValueInfoTypeInfo", handle)
            tensor = info and api.get(c_void_p, "CastTypeInfoToTensorInfo", info)
            self.view.types[name] = api.get(c_int, "GetTensorElementType", tensor) if tensor else _UNSUPPORTED_TYPE
            if tensor and (shape := api.shape(tensor)) and shape[-1] > 0:
                self.view.widths[name] = shape[-1]
            if api.get(c_bool, "ValueInfo_IsConstantInitializer", handle):
                self.view.constants[name] = functools.cache(functools.partial(self._constant, handle))
        return name

    def _constant(self, handle: int) -> NDArray[Any]:
        return self._api.array(self._api.get(c_void_p, "ValueInfo_GetInitializerValue", handle))


def new_node(
    api: Api,
    name: bytes,
    operator: str,
    inputs: tuple[str, ...],
    outputs: tuple[str, ...],
    attributes: dict[str, int | str],
) -> int:
    """Makes one of Microsoft's nodes. It takes over its attributes, and whoever is given it frees it."""

    def attribute(name: str, value: int | str) -> int:
        text = str(value).encode()
        content = (
            (text, len(text), STRING_ATTRIBUTE) if isinstance(value, str) else (byref(c_int64(value)), 1, INT_ATTRIBUTE)
        )
        return int(api.get(c_void_p, "CreateOpAttr", name.encode(), *content))

    def listed(names: tuple[str, ...]) -> tuple[Any, int]:
        return (c_char_p * len(names))(*(each.encode(errors="surrogateescape") for each in names)), len(names)

    handles = (c_size_t * len(attributes))(*map(attribute, attributes, attributes.values()))
    node = c_size_t()
    described = (operator.encode(), b"com.microsoft", name, *listed(inputs), *listed(outputs), handles, len(handles))
    api.checked_in("GetModelEditorApi", CREATE_NODE, *described, byref(node))
    return node.value
