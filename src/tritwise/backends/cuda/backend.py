"""The back end's public face: it brings arrays into the shapes that the kernels take."""

from collections.abc import Callable
from typing import get_args

import numpy as np
import torch
import triton

from tritwise.backends.base import Backend, Program
from tritwise.backends.cuda import weights
from tritwise.backends.cuda.dense import dense_product
from tritwise.backends.cuda.gpu import Gpu, Launch
from tritwise.backends.cuda.matmul import matmul
from tritwise.backends.cuda.norm import norm
from tritwise.backends.cuda.operands import Source, Target
from tritwise.backends.cuda.packed import packed_product
from tritwise.backends.cuda.program import CudaProgram
from tritwise.backends.cuda.repeats import Repeats
from tritwise.backends.cuda.weights import CudaPacked
from tritwise.backends.strides import collapse
from tritwise.coded import CodedMatrix
from tritwise.plan import Extension, Plan, Rule

Tensor = torch.Tensor


class CudaBackend(Backend):
    extensions = frozenset(get_args(Extension))

    def __init__(self, name: str, gpu: Gpu) -> None:
        self.name, self.gpu, self.repeats = name, gpu, Repeats(gpu)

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

    def packed_linear(self, x: Tensor, w: CudaPacked, bias: Tensor | None, rule: Rule, out: Tensor) -> None:
        def product(x: Tensor, y: Tensor) -> Launch | None:
            return packed_product(self.gpu, Source.of(x), w, rule, Target.of(y, bias))

        self.repeats.run((w.identity, rule), (x, bias, out), lambda: _by_rows(x, out, product), w.arrays)

    def dense_linear(self, x: Tensor, w: Tensor, bias: Tensor | None, out: Tensor) -> None:
        def product(x: Tensor, y: Tensor) -> Launch:
            return dense_product(self.gpu, Source.of(x), w, Target.of(y, bias))

        self.repeats.run(
            "dense", (x, w, bias, out), lambda: product(x, out) if w.ndim == 3 else _by_rows(x, out, product)
        )

    def matmul(self, a: Tensor, b: Tensor, out: Tensor, accumulate: bool) -> None:
        self.repeats.run(("matmul", accumulate), (a, b, out), lambda: matmul(self.gpu, a, b, out, accumulate))

    def norm(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, center: bool, out: Tensor
    ) -> None:
        self.repeats.run(
            (eps, center), (x, weight, bias, out), lambda: norm(self.gpu, x, weight, bias, eps, center, out)
        )

    def compile(self, plan: Plan) -> Program:
        self.require(plan)
        with self.gpu.room_for("this model"):
            return CudaProgram(self.gpu, plan)


def _by_rows(x: Tensor, out: Tensor, product: Callable[[Tensor, Tensor], Launch | None]) -> Launch | None:
    """Run a product on x [..., K] and out [..., N] as matrices: views, wherever rows are evenly spaced."""
    if x.ndim == 2:
        return product(x, out)
    rows, n = x.reshape(-1, x.shape[-1]), out.shape[-1]
    if out.is_contiguous() or len(collapse(out.shape[:-1], out.stride())) == 1:
        return product(rows, out.view(-1, n))
    product(rows, y := out.new_empty(len(rows), n))
    out.copy_(y.view(out.shape))
    return None
