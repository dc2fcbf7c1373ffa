"""The parts of ONNX Runtime's C API that a custom operator and a provider need."""

import contextlib
import ctypes
import functools
import math
from collections.abc import Callable
from ctypes import CFUNCTYPE, byref, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill.onnx.graph_view import FLOAT16, FLOAT32, INT4, UINT4, UINT8, packed_shape
from bitmill.quant.floats import small_float
from bitmill.runtime.pool import function_address, keep_forever

VERSION = 17  # The first with KernelContext_ParallelFor.
PROVIDER_VERSION = 24  # Of the provider's tables, and the oldest ONNX Runtime that they are used with.
INVALID_ARGUMENT = 2
CPU = 0  # A type of device.
INT_ATTRIBUTE, INTS_ATTRIBUTE, FLOAT_ATTRIBUTE, STRING_ATTRIBUTE, TENSOR_ATTRIBUTE = 1, 2, 3, 5, 8
CREATE_DEVICE, ADD_NODES_TO_FUSE = 0, 2  # In the table for providers.
CREATE_NODE = 6  # In the table for editing models.

# Places in the table of functions, which only ever grows.
SLOTS = {
    "CreateStatus": 0,
    "GetErrorMessage": 2,
    "CreateEnv": 3,
    "CreateCustomOpDomain": 26,
    "CustomOpDomain_Add": 27,
    "AddCustomOpDomain": 28,
    "CreateTensorAsOrtValue": 48,
    "GetTensorMutableData": 51,
    "CastTypeInfoToTensorInfo": 55,
    "GetTensorElementType": 60,
    "GetDimensionsCount": 61,
    "GetDimensions": 62,
    "GetTensorTypeAndShape": 65,
    "GetAllocatorWithDefaultOptions": 78,
    "KernelInfoGetAttribute_float": 85,
    "KernelInfoGetAttribute_int64": 86,
    "KernelInfoGetAttribute_string": 87,
    "KernelContext_GetInput": 90,
    "KernelContext_GetOutput": 91,
    "ReleaseStatus": 93,
    "ReleaseValue": 96,
    "ReleaseTensorTypeAndShapeInfo": 99,
    "AddSessionConfigEntry": 130,
    "CreateOpAttr": 211,
    "KernelInfo_GetInputCount": 230,
    "KernelInfo_GetInputName": 232,
    "KernelInfo_GetOutputName": 233,
    "GetSessionConfigEntry": 238,
    "KernelInfo_GetNodeName": 244,
    "KernelInfoGetConstantInput_tensor": 249,
    "ReadOpAttr": 272,
    "KernelContext_ParallelFor": 274,
    "GetValueInfoName": 289,
    "GetValueInfoTypeInfo": 290,
    "GetModelEditorApi": 291,
    "GetKeyValue": 297,
    "ReleaseKeyValuePairs": 300,
    "RegisterExecutionProviderLibrary": 301,
    "GetEpDevices": 303,
    "SessionOptionsAppendExecutionProvider_V2": 304,
    "HardwareDevice_Type": 307,
    "EpDevice_EpName": 312,
    "GetEpApi": 317,
    "ValueInfo_GetInitializerValue": 326,
    "ValueInfo_IsConstantInitializer": 331,
    "Graph_GetModelPath": 334,
    "Graph_GetNumOutputs": 340,
    "Graph_GetOutputs": 341,
    "Graph_GetNumNodes": 344,
    "Graph_GetNodes": 345,
    "Graph_GetParentNode": 346,
    "Node_GetName": 349,
    "Node_GetOperatorType": 350,
    "Node_GetDomain": 351,
    "Node_GetNumInputs": 353,
    "Node_GetInputs": 354,
    "Node_GetNumOutputs": 355,
    "Node_GetOutputs": 356,
    "Node_GetNumImplicitInputs": 357,
    "Node_GetImplicitInputs": 358,
    "Node_GetNumAttributes": 359,
    "Node_GetAttributes": 360,
    "Node_GetAttributeByName": 361,
    "OpAttr_GetTensorAttributeAsOrtValue": 362,
    "OpAttr_GetType": 363,
    "OpAttr_GetName": 364,
    "KernelInfo_GetConfigEntries": 391,
}

BFLOAT16, E4M3, E8M0 = 16, 17, 26  # The last is 24 in ONNX files, but not here.
_NUMPY_TYPES = {FLOAT32: "float32", 2: "uint8", 3: "int8", 6: "int32", 7: "int64", FLOAT16: "float16", 11: "float64"}
_SMALL_FLOATS = {BFLOAT16: "bfloat16", E4M3: "float8_e4m3fn", E8M0: "float8_e8m0fnu"}


class OrtError(RuntimeError):
    pass


class Api:
    """Python may hold two copies of ONNX Runtime, since onnxruntime-genai loads its own."""

    def __init__(self, base: int) -> None:
        get_api, get_version = (c_size_t * 2).from_address(base)
        self.version: str = CFUNCTYPE(c_char_p)(get_version)().decode()
        self.minor_version = int(self.version.split(".")[1])
        self.address: int = CFUNCTYPE(c_void_p, c_uint32)(get_api)(min(VERSION, self.minor_version))

    def call(self, name: str, *arguments: Any) -> int:
        """Every argument is an integer, a string or a reference, and takes one word."""
        function = c_void_p.from_address(self.address + 8 * SLOTS[name]).value or 0
        return CFUNCTYPE(c_void_p, *[c_void_p] * len(arguments))(function)(*arguments) or 0

    def checked(self, name: str, *arguments: Any) -> None:
        self.check(self.call(name, *arguments))

    def check(self, status: int) -> None:
        if status:
            text = ctypes.string_at(self.call("GetErrorMessage", status))
            self.call("ReleaseStatus", status)
            raise OrtError(text.decode(errors="replace"))

    def checked_in(self, table: str, slot: int, *arguments: Any) -> None:
        """Calls a function of the further table that the function `table` returns."""
        function = c_size_t.from_address(self.call(table) + 8 * slot).value
        self.check(CFUNCTYPE(c_size_t, *[c_void_p] * len(arguments))(function)(*arguments))

    def get(self, kind: Any, name: str, *arguments: Any) -> Any:
        """The result of a function whose last argument receives it."""
        result = kind()
        self.checked(name, *arguments, byref(result))
        return result.value

    def text(self, name: str, *arguments: Any) -> str:
        size = c_size_t(self.get(c_size_t, name, *arguments, None))
        buffer = ctypes.create_string_buffer(size.value)
        self.checked(name, *arguments, buffer, byref(size))
        return buffer.value.decode(errors="replace")

    def setting(self, options: int, key: str) -> str | None:
        with contextlib.suppress(OrtError):
            return self.text("GetSessionConfigEntry", options, key.encode())
        return None

    def status(self, label: str, error: BaseException) -> int:
        text = f"{label}: {str(error) or type(error).__name__}"
        return self.call("CreateStatus", INVALID_ARGUMENT, text.encode(errors="replace"))

    def knows_type(self, element_type: int) -> bool:
        allocator = self.get(c_void_p, "GetAllocatorWithDefaultOptions")
        with contextlib.suppress(OrtError):
            self.call("ReleaseValue", self.get(c_void_p, "CreateTensorAsOrtValue", allocator, None, 0, element_type))
            return True
        return False

    def shape(self, info: int) -> tuple[int, ...]:
        """A size that is not known is -1."""
        shape = (c_int64 * self.get(c_size_t, "GetDimensionsCount", info))()
        self.checked("GetDimensions", info, shape, len(shape))
        return tuple(shape)

    def array(self, tensor: int) -> NDArray[Any]:
        """A view, good only while ONNX Runtime keeps the tensor."""
        info = self.get(c_void_p, "GetTensorTypeAndShape", tensor)
        try:
            kind = self.get(c_int, "GetTensorElementType", info)
            shape = self.shape(info)
        finally:
            self.call("ReleaseTensorTypeAndShapeInfo", info)
        if kind in (UINT4, INT4):
            kind, shape = UINT8, packed_shape(shape)
        if kind not in _NUMPY_TYPES and kind not in _SMALL_FLOATS:
            raise TypeError(f"an input has ONNX element type {kind}, which bitmill does not take.")
        dtype = np.dtype(_NUMPY_TYPES[kind]) if kind in _NUMPY_TYPES else small_float(_SMALL_FLOATS[kind])
        data = self.get(c_void_p, "GetTensorMutableData", tensor)
        nbytes = math.prod(shape) * dtype.itemsize
        return np.asarray(_Foreign(data, nbytes) if nbytes else np.empty(0, np.uint8)).view(dtype).reshape(shape)


api_at = functools.cache(Api)


def takes_providers(onnxruntime: Any) -> bool:
    """Whether this ONNX Runtime module is new enough for a plugin execution provider."""
    return int(onnxruntime.__version__.split(".")[1]) >= PROVIDER_VERSION


def callback(function: Callable[..., int], arguments: int) -> int:
    wrapped = CFUNCTYPE(c_size_t, *[c_size_t] * arguments)(function)
    keep_forever(wrapped)
    return function_address(wrapped)


def guarded(api: Api, function: Callable[..., None], arguments: int) -> int:
    """A callback that returns a status. Nothing may unwind into ONNX Runtime, or be lost on the way."""

    def call(*given: int) -> int:
        try:
            function(*given)
        except BaseException as error:
            return api.status("bitmill", error)
        return 0

    return callback(call, arguments)


def message(label: str, text: str) -> NDArray[np.uint8]:
    """Makes a message for generated code to fail with."""
    return np.frombuffer(f"{label}: {text}\0".encode(errors="replace"), np.uint8)


class _Foreign:
    """Shows memory to NumPy. A ctypes array would leave a new type behind for every size."""

    def __init__(self, address: int, nbytes: int) -> None:
        self.__array_interface__ = {"version": 3, "shape": (nbytes,), "typestr": "|u1", "data": (address, True)}
