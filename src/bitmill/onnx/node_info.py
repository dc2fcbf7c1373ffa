"""What ONNX Runtime tells a custom operator of its node."""

import contextlib
import ctypes
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any

from numpy.typing import NDArray

from bitmill.onnx.c_api import Api, OrtError

_VERSION_WITH_CONFIG = 24


class NodeInfo:
    """A node, while its kernel is being made."""

    def __init__(self, api: Api, info: int) -> None:
        self.api = api
        self._info = info
        self.name = (
            api.text("KernelInfo_GetNodeName", info) or f"with output {api.text('KernelInfo_GetOutputName', info, 0)}"
        )

    def attributes(self, kinds: dict[str, type]) -> dict[str, Any]:
        """Returns those of these attributes that the node has."""
        found = {}
        for name, kind in kinds.items():
            with contextlib.suppress(OrtError):
                if kind is str:
                    found[name] = self.api.text("KernelInfoGetAttribute_string", self._info, name.encode())
                else:
                    suffix, c_type = ("int64", c_int64) if kind is int else ("float", c_float)
                    found[name] = self.api.get(c_type, f"KernelInfoGetAttribute_{suffix}", self._info, name.encode())
        return found

    def connected_inputs(self) -> list[int]:
        count = self.api.get(c_size_t, "KernelInfo_GetInputCount", self._info)
        return [index for index in range(count) if self.api.text("KernelInfo_GetInputName", self._info, index)]

    def constant(self, index: int) -> NDArray[Any] | None:
        is_constant = c_int()
        tensor = self.api.get(c_void_p, "KernelInfoGetConstantInput_tensor", self._info, index, byref(is_constant))
        return self.api.array(tensor) if is_constant.value else None

    def session_setting(self, key: str) -> str | None:
        if self.api.minor_version < _VERSION_WITH_CONFIG:
            return None
        entries = self.api.get(c_void_p, "KernelInfo_GetConfigEntries", self._info)
        value = self.api.call("GetKeyValue", entries, key.encode())
        text = ctypes.string_at(value).decode() if value else None
        self.api.call("ReleaseKeyValuePairs", entries)
        return text
