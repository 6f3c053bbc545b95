"""llama.cpp's `ggml_mul_mat`, called through ctypes, on the CPU or on CUDA."""

import ctypes
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

TYPES = {"f32": 0, "tq2_0": 35, "q1_0": 41, "q2_0": 42}
DEVICE_TYPES = {"cpu": 0, "cuda": 1}
SIGNATURES = {
    "new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "new_graph_custom": (c_void_p, c_void_p, c_size_t, c_bool),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "free": (None, c_void_p),
    "version": (c_char_p,),
    "backend_dev_by_type": (c_void_p, c_int),
    "backend_dev_init": (c_void_p, c_void_p, c_char_p),
    "backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "backend_alloc_ctx_tensors": (c_void_p, c_void_p, c_void_p),
    "backend_buffer_free": (None, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
}


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class Ggml:
    """`folder` holds libggml.so and its back ends: `build/bin` of a llama.cpp build."""

    def __init__(self, folder: Path, device: str, threads: int = 2):
        library = ctypes.CDLL(str(Path(folder) / "libggml.so"))
        for name, (result, *arguments) in {**SIGNATURES, "init": (c_void_p, InitParams)}.items():
            setattr(self, name, ctypes.CFUNCTYPE(result, *arguments)((f"ggml_{name}", library)))
        found = self.backend_dev_by_type(DEVICE_TYPES[device])
        if not found:
            raise SystemExit(f"The llama.cpp build in {folder} has no {device} device.")
        self.backend = self.backend_dev_init(found, None)
        if device == "cpu":
            self.backend_cpu_set_n_threads(self.backend, threads)


class Products:
    """One graph that multiplies x [M, K] by each of several copies of a matrix. Calling it runs them all.

    It waits for the result. On CUDA, ggml replays a CUDA graph once it has seen the same one twice.
    """

    def __init__(
        self, ggml: Ggml, data: bytes, kind: str, n: int, x: np.ndarray, copies: int, calls: int = 0
    ):
        """With more `calls` than copies, it goes round them again."""
        calls = max(calls, copies)
        self.ggml, self.shape = ggml, (len(x), n)
        m, k = x.shape
        self.context = context = ggml.init(InitParams((1 << 20) + 4096 * calls, None, True))
        rows = ggml.new_tensor_2d(context, TYPES["f32"], k, m)
        weights = [ggml.new_tensor_2d(context, TYPES[kind], k, n) for _ in range(copies)]
        self.graph = ggml.new_graph_custom(context, 2 * calls + 8, False)
        for call in range(calls):
            self.last = ggml.mul_mat(context, weights[call % copies], rows)
            ggml.build_forward_expand(self.graph, self.last)
        self.buffer = ggml.backend_alloc_ctx_tensors(context, ggml.backend)
        x = np.ascontiguousarray(x, np.float32)
        ggml.backend_tensor_set(rows, x.ctypes.data, 0, x.nbytes)
        for w in weights:
            ggml.backend_tensor_set(w, data, 0, len(data))

    def __call__(self) -> None:
        if status := self.ggml.backend_graph_compute(self.ggml.backend, self.graph):
            raise RuntimeError(f"ggml failed with status {status}")

    def result(self) -> np.ndarray:
        self()
        y = np.empty(self.shape, np.float32)
        self.ggml.backend_tensor_get(self.last, y.ctypes.data, 0, y.nbytes)
        return y

    def __del__(self):
        self.ggml.backend_buffer_free(self.buffer)
        self.ggml.free(self.context)
