"""The WebGPU back end."""

from functools import partial
from math import prod
from typing import Any

import numpy as np

from tritwise.backends.base import Backend, Program
from tritwise.backends.webgpu import linear, matrix, norm
from tritwise.backends.webgpu.array import WebGpuArray, contiguous_strides
from tritwise.backends.webgpu.gpu import Buffer, Gpu
from tritwise.backends.webgpu.program import WebGpuProgram
from tritwise.backends.webgpu.shaders import Shaders
from tritwise.backends.webgpu.tape import Tapes
from tritwise.coded import CodedMatrix
from tritwise.machine import available_memory
from tritwise.plan import Plan, Rule

UNKNOWN_MEMORY = 1 << 40


class WebGpuBackend(Backend):
    extensions = frozenset({"Hadamard rotation", "gated attention", "Gated DeltaNet"})

    def __init__(self, name: str, gpu: Gpu) -> None:
        self.name, self.gpu, self.shaders = name, gpu, Shaders(gpu)
        self.tapes = Tapes(self.shaders)

    def describe(self) -> str:
        subgroups = "subgroups" if self.gpu.subgroups else "no subgroups"
        return f"{self.gpu.adapter}, {subgroups}, bindings of {self.gpu.binding_limit / 2**20:.0f} MiB"

    def free_memory(self) -> int:
        """WebGPU cannot say how much memory a card has, so there the allocation that fails is the test."""
        return available_memory() if self.gpu.adapter.shares_host_memory else UNKNOWN_MEMORY

    def empty(self, shape: tuple[int, ...], dtype: Any) -> WebGpuArray:
        shape, dtype = tuple(shape), np.dtype(dtype)
        return self._array(self.gpu.borrow(prod(shape) * dtype.itemsize), shape, dtype)

    def upload(self, array: np.ndarray) -> WebGpuArray:
        return self._array(self.gpu.upload(array), array.shape, array.dtype)

    def _array(self, buffer: Buffer, shape: tuple[int, ...], dtype: np.dtype) -> WebGpuArray:
        return WebGpuArray(self, buffer, 0, shape, contiguous_strides(shape, dtype.itemsize), dtype)

    def download(self, array: WebGpuArray) -> np.ndarray:
        if not array.size:
            return np.empty(array.shape, array.dtype)
        start, end = array.extent()
        start -= start % 4
        raw = self.gpu.download(array.buffer, start, end - start)
        view = np.ndarray(array.shape, array.dtype, raw, array.offset - start, array.strides)
        return view if view.flags.c_contiguous else view.copy()

    def synchronize(self) -> None:
        self.gpu.synchronize()

    def pack(self, coded: CodedMatrix) -> matrix.GpuMatrix:
        return matrix.pack(self.gpu, coded)

    def unpack(self, packed: matrix.GpuMatrix) -> CodedMatrix:
        return matrix.unpack(self.gpu, packed)

    def packed_linear(
        self, x: WebGpuArray, w: matrix.GpuMatrix, bias: Any, rule: Rule, out: WebGpuArray
    ) -> None:
        call = partial(linear.packed_linear, self.shaders, x, w, bias, rule, out)
        weights = [buffer for shard in w.shards for buffer in (shard.codes, shard.scales)]
        self.tapes.run((w.layout, rule), (x, bias, out), call, weights)

    def dense_linear(self, x: WebGpuArray, w: WebGpuArray, bias: Any, out: WebGpuArray) -> None:
        self.tapes.run(
            "dense", (x, w, bias, out), partial(linear.dense_linear, self.shaders, x, w, bias, out)
        )

    def matmul(self, a: WebGpuArray, b: WebGpuArray, out: WebGpuArray, accumulate: bool) -> None:
        fusion = linear.Fusion(accumulate=accumulate)
        self.tapes.run(
            fusion, (a, b, out), lambda: linear.dense_linear(self.shaders, a, b.T, None, out, fusion)
        )

    def norm(
        self, x: WebGpuArray, weight: Any, bias: Any, eps: float, center: bool, out: WebGpuArray
    ) -> None:
        call = partial(norm.norm, self.shaders, x, weight, bias, eps, center, out)
        self.tapes.run((eps, center), (x, weight, bias, out), call)

    def compile(self, plan: Plan) -> Program:
        self.require(plan)
        return WebGpuProgram(self, self.shaders, plan)
