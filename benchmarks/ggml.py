"""llama.cpp's matrix products alone, through the ggml libraries that llama-cpp-python builds."""

import ctypes
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import llama_cpp
import numpy as np

F32 = 0
_libraries = [
    ctypes.CDLL(str(next(Path(llama_cpp.__file__).parent.glob(f"lib/*ggml-{part}.*")))) for part in ("base", "cpu")
]


class _Memory(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


def _function(name, result, *arguments):
    library = next(library for library in _libraries if hasattr(library, f"ggml_{name}"))
    return ctypes.CFUNCTYPE(result, *arguments)((f"ggml_{name}", library))


_init = _function("init", c_void_p, _Memory)
_free = _function("free", None, c_void_p)
_new_matrix = _function("new_tensor_2d", c_void_p, c_void_p, c_int, c_int64, c_int64)
_data = _function("get_data", c_void_p, c_void_p)
_mul_mat = _function("mul_mat", c_void_p, c_void_p, c_void_p, c_void_p)
_new_graph = _function("new_graph", c_void_p, c_void_p)
_add_to_graph = _function("build_forward_expand", None, c_void_p, c_void_p)
_quantize = _function("quantize_chunk", c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p)
_set_threads = _function("backend_cpu_set_n_threads", None, c_void_p, c_int)
_compute = _function("backend_graph_compute", c_int, c_void_p, c_void_p)
_backend = _function("backend_cpu_init", c_void_p)()


def quantize(floats, type_number):
    """The blocks' bytes, a row at a time."""
    blocks = np.empty(floats.nbytes, np.uint8)
    importance = np.ones(floats.shape[1], np.float32)  # The IQ types must have one.
    nbytes = _quantize(type_number, floats.ctypes.data, blocks.ctypes.data, 0, *floats.shape, importance.ctypes.data)
    return blocks[:nbytes].reshape(len(floats), -1).copy()


class Products:
    """x times each of the matrices, as one graph."""

    def __init__(self, matrices, type_number, x, threads):
        self._shape = (len(x), len(matrices[0]))
        self._threads = threads
        nbytes = x.nbytes + sum(matrix.nbytes + 4 * np.prod(self._shape) for matrix in matrices)
        self._memory = np.empty(nbytes + (8 << 20), np.uint8)  # NumPy's, so that it has the same pages as bitmill.
        self._context = _init(_Memory(self._memory.nbytes - 64, (self._memory.ctypes.data | 63) + 1, False))
        self._graph = _new_graph(self._context)
        inputs = self._tensor(x, F32, x.shape[1])
        for matrix in matrices:
            self._last = _mul_mat(self._context, self._tensor(matrix, type_number, x.shape[1]), inputs)
            _add_to_graph(self._graph, self._last)

    def _tensor(self, array, type_number, inputs):
        tensor = _new_matrix(self._context, type_number, inputs, len(array))
        ctypes.memmove(_data(tensor), array.ctypes.data, array.nbytes)
        return tensor

    def __call__(self):
        """Returns the last product."""
        _set_threads(_backend, self._threads)
        assert _compute(_backend, self._graph) == 0
        return np.ctypeslib.as_array(ctypes.cast(_data(self._last), ctypes.POINTER(ctypes.c_float)), self._shape)

    def __del__(self):
        _free(self._context)
