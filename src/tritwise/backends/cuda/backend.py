"""The back end's public face: it brings arrays into the shapes that the kernels take."""

from collections.abc import Callable
from functools import partial
from typing import get_args

import numpy as np
import torch
import triton

from tritwise.backends.base import Backend, Program, Replay
from tritwise.backends.cuda import blas, halves, weights
from tritwise.backends.cuda.dense import dense_product
from tritwise.backends.cuda.gpu import Gpu
from tritwise.backends.cuda.norm import norm
from tritwise.backends.cuda.operands import Source, Target
from tritwise.backends.cuda.packed import packed_product
from tritwise.backends.cuda.program import CudaProgram
from tritwise.backends.cuda.tape import replay
from tritwise.backends.cuda.weights import CudaPacked
from tritwise.backends.strides import collapse
from tritwise.coded import CodedMatrix
from tritwise.plan import Extension, Plan, Rule

Tensor = torch.Tensor


class CudaBackend(Backend):
    extensions = frozenset(get_args(Extension))

    def __init__(self, name: str, gpu: Gpu) -> None:
        self.name, self.gpu = name, gpu

    def describe(self) -> str:
        card = torch.cuda.get_device_properties(self.gpu.device)
        overlap = ", dependent launch" if self.gpu.hopper else ""
        return f"{card.name}, sm_{card.major}{card.minor}, Triton {triton.__version__}{overlap}"

    def free_memory(self) -> int:
        device = self.gpu.device
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached

    def upload(self, array: np.ndarray) -> Tensor:
        with self.gpu.room_for(f"an array of {array.nbytes:,} bytes"):
            return self.gpu.upload(array)

    def download(self, array: Tensor) -> np.ndarray:
        return self.gpu.download(array)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.gpu.device)

    def synchronize(self) -> None:
        self.gpu.synchronize()

    def pack(self, matrix: CodedMatrix) -> CudaPacked:
        with self.gpu.room_for(f"a matrix of shape {list(matrix.shape)}"):
            return weights.pack(self.gpu, matrix)

    def unpack(self, packed: CudaPacked) -> CodedMatrix:
        return weights.unpack(packed)

    def packed_linear(
        self, x: Tensor, w: CudaPacked, bias: Tensor | None, rule: Rule, out: Tensor
    ) -> Replay | None:
        def product(x: Tensor, y: Tensor) -> Replay | None:
            def call(gpu: Gpu) -> None:
                packed_product(gpu, Source.of(x), w, rule, Target.of(y, bias))

            return replay(self.gpu, (w.identity, rule), (x, y, bias, None), call, w.arrays)

        return _by_rows(x, out, product)

    def dense_linear(self, x: Tensor, w: Tensor, bias: Tensor | None, out: Tensor) -> Replay | None:
        product = partial(self._multiply, w, bias, False)
        return product(x, out) if w.ndim == 3 else _by_rows(x, out, product)

    def matmul(self, a: Tensor, b: Tensor, out: Tensor, accumulate: bool) -> Replay | None:
        return self._multiply(b.t(), None, accumulate, a, out)

    def _multiply(
        self, w: Tensor, bias: Tensor | None, accumulate: bool, x: Tensor, out: Tensor
    ) -> Replay | None:
        halved = w.ndim == 2 and halves.pays(x, w)
        if w.ndim == 2 and not halved and blas.suits(x, w):
            blas.product(x, w, bias, out, accumulate)
            return None

        def call(gpu: Gpu) -> None:
            product = halves.product if halved else dense_product
            product(gpu, Source.of(x), w, Target.of(out, bias), "add" if accumulate else "store")

        return replay(self.gpu, ("dense", accumulate), (x, out, bias, w), call)

    def norm(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, center: bool, out: Tensor
    ) -> Replay | None:
        operands = x, None if out is x else out, bias, weight
        return replay(
            self.gpu, (eps, center), operands, lambda gpu: norm(gpu, x, weight, bias, eps, center, out)
        )

    def compile(self, plan: Plan) -> Program:
        self.require(plan)
        with self.gpu.room_for("this model"):
            return CudaProgram(self.gpu, plan)


def _by_rows(x: Tensor, out: Tensor, product: Callable[[Tensor, Tensor], Replay | None]) -> Replay | None:
    """Run a product on x [..., K] and out [..., N] as matrices: views, wherever rows are evenly spaced."""
    if x.ndim == 2:
        return product(x, out)
    rows, n = x.reshape(-1, x.shape[-1]), out.shape[-1]
    if out.is_contiguous() or len(collapse(out.shape[:-1], out.stride())) == 1:
        again = product(rows, out.view(-1, n))
        return again if rows.data_ptr() == x.data_ptr() else None
    product(rows, y := out.new_empty(len(rows), n))
    out.copy_(y.view(out.shape))
    return None
