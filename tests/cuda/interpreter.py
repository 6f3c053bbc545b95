"""Runs the CUDA back end on the CPU, in Triton's interpreter: `python -m tests.cuda.interpreter PATTERN...`.

It checks the kernels' logic and the host code on the conformance cases whose names match. The interpreter
knows neither assembly nor bfloat16 arithmetic, so NumPy twins stand in for them. It must be chosen before
Triton is imported, which is why this is a program of its own.
"""

import os

os.environ.update(TRITON_INTERPRET="1", OPENBLAS_NUM_THREADS="1")

import re
import sys
import time
from contextlib import nullcontext
from fnmatch import fnmatch
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from ml_dtypes import bfloat16
from triton.runtime import interpreter

from tritwise import arrays, backends
from tritwise.backends.cuda import gpu, program, ptx
from tritwise.backends.cuda.backend import CudaBackend
from tritwise.backends.cuda.gpu import Gpu
from tritwise.conformance import CASES

shared = np.zeros(0, np.int32)


def load(addresses, dtype, live=1):
    mask = np.full(addresses.shape, live != 0)
    return interpreter._interpreter.load(addresses, mask, np.zeros(addresses.shape, dtype), dtype)


def as_bytes(words, dtype):
    return np.ascontiguousarray(words)[..., None].view(dtype).astype(np.int32)


def run_assembly(code, *operands):
    """The results of one of `ptx.py`'s snippets. Only their bits count."""
    global shared
    numbers = [int(n, 0) for n in re.findall(r"[ \[](0x\w+|\d+)[;,\]]", code)]
    if "wait_" in code:
        return [np.zeros(1, np.int32)]
    if "prefetch" in code:
        return [np.zeros(operands[0].shape, np.int32)]
    if "cp.async" in code:
        assert not (operands[0] % 16).any() and not (operands[1] % 16).any()
        for i in range(4):
            shared[operands[0] // 4 + i] = load(operands[1] + np.uint64(4 * i), np.dtype(np.int32))
        return [operands[0]]
    if "ld.global" in code and "v4" in code:
        assert not (operands[0] % 16).any()
        return [load(operands[0] + np.uint64(4 * i), np.dtype(np.int32), *operands[1:]) for i in range(4)]
    if "st.global" in code or "red.global" in code:
        addresses, bits, live = operands
        if "red.global" in code:
            bits = bits.view(np.float32) + load(addresses, np.dtype(np.float32), live)
        interpreter._interpreter.store(*map(np.ascontiguousarray, (addresses, bits, live != 0)))
        return [live]
    if "ld.global" in code:
        return [load(operands[0], np.dtype(np.int16 if "b16" in code else np.int32), *operands[1:])]
    if "staged" in code:
        shared = np.full(numbers[0] // 4, -1, np.int32)  # NaN
        return [np.zeros(1, np.int32)]
    if "st.shared" in code:
        shared[operands[0] // 4] = operands[1]
        return [operands[0]]
    if "ld.shared" in code:
        count = 4 if "v4" in code else 2
        assert not (operands[0] % (4 * count)).any()
        return [shared[operands[0] // 4 + i] for i in range(count)]
    if "dp4a" in code:
        products = as_bytes(operands[0], np.uint8) * as_bytes(operands[1], np.int8)
        return [products.sum(-1, dtype=np.int32) + operands[2]]
    if "@p add.f32" in code:
        registers = [*operands[: (count := len(set(re.findall(r"f32 \$(\d+)", code))))], *operands]
        for mask, total, x in re.findall(r"(\d+); setp[^@]*@p add.f32 \$(\d+), \$\d+, \$(\d+)", code):
            before = registers[int(total)]
            registers[int(total)] = np.where(operands[-1] & int(mask), before + registers[int(x)], before)
        return registers[:count]
    if "mul.rn" in code:
        return [operands[0] * operands[1]]
    if "mad.lo" in code:
        shift, mask, stride, addend, flip = (n & 255 for n in numbers)
        return [(operands[0] >> shift & mask) * stride + addend ^ flip]
    if "rcp" in code:
        return [1 / operands[0]]
    if "f16x2" in code:
        mask, base, _, zero = (np.uint32(n) for n in numbers)
        pairs = (operands[0] & mask | base)[..., None].view(np.float16) - zero[None].view(np.float16)
        levels = [pairs[..., 0], pairs[..., 1]]
        return levels if len(operands) == 1 else [level * operands[1] for level in levels]
    assert "sin.approx" in code, code
    return [np.sin(operands[0]), np.cos(operands[0])]


def create_inline_asm(self, code, constraints, values, types, is_pure, pack):
    results = run_assembly(code, *np.broadcast_arrays(*(value.data for value in values)))
    handles = [
        interpreter.TensorHandle(
            np.array(result, order="C").view(interpreter._get_np_dtype(kind.scalar)), kind.scalar
        )
        for result, kind in zip(results, types, strict=True)
    ]
    return SimpleNamespace(get_result=handles.__getitem__)


def numbers_of(handle):
    return handle.data.view(bfloat16) if handle.dtype.scalar == tl.bfloat16 else handle.data


def cast(self, source, kind, rounding=None):
    if kind.scalar == tl.bfloat16:
        return interpreter.TensorHandle(numbers_of(source).astype(bfloat16).view(np.uint16), tl.bfloat16)
    return interpreter.TensorHandle(numbers_of(source).astype(interpreter._get_np_dtype(kind)), kind.scalar)


def create_dot(self, a, b, total, *options):
    product = numbers_of(a).astype(np.float64) @ numbers_of(b).astype(np.float64)
    return interpreter.TensorHandle((product + total.data).astype(total.data.dtype), total.dtype.scalar)


def create_splat(self, kind, value):
    """The interpreter's own turns the result of comparing scalars into integers, which no mask may be."""
    return interpreter.TensorHandle(np.full(kind.shape, value.data.flat[0]), value.dtype.scalar)


def reduce(self, operands, generic=interpreter.ReduceOps.apply_impl):
    """The generic reduction calls Python for every element."""
    if self.combine_fn is ptx.larger:
        return self.min_max(operands[0], np.max)
    if self.combine_fn.fn.__name__ == "_larger_and_sum":
        return self.min_max(operands[0], np.max), self.sum(operands[1])
    return generic(self, operands)


def patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())  # NumPy 2.4 refuses int()


class InterpretedGpu(Gpu):
    def launch(self, kernel, grid, *arguments, **options):
        with np.errstate(all="ignore"):
            kernel[grid](*arguments, HOPPER=self.hopper, **options)

    def synchronize(self):
        pass


class Finished:
    """Stands in for streams and events: the interpreter has finished when it returns."""

    def __getattr__(self, name):
        return lambda *arguments: self


def install():
    """Make "cuda" the interpreter, and every tensor one of its arrays."""
    builder = interpreter.InterpreterBuilder
    builder.create_inline_asm, builder.create_dot = create_inline_asm, create_dot
    builder.create_splat = create_splat
    builder.cast_impl = builder.create_fp_to_fp = cast
    builder.get_bf16 = lambda self, value: cast(self, self.get_fp32(value), tl.bfloat16)
    interpreter.ReduceOps.apply_impl, interpreter._patch_lang_tensor = reduce, patch_tensor
    gpu._Constants = lambda record: record  # the interpreter computes with plain numbers
    tl.constexpr.__rmod__ = lambda self, other: other % self.value
    tl.tuple.__radd__ = lambda self, other: (*other, *self)
    interpreter._patch_lang(ptx.wait.fn)  # once and for all: doing it at every call takes most of the time
    interpreter._patch_lang(tl.sum.fn)
    interpreter._patch_lang = lambda function: SimpleNamespace(restore=lambda: None)
    ptx.gdc_wait = ptx.gdc_launch_dependents = lambda: None

    backend = CudaBackend("cuda", InterpretedGpu(torch.device("cpu"), 4, 9, 232448))
    backends._backends["cuda"] = backend
    for dtype in torch.float32, torch.float16, torch.bfloat16:
        arrays._admit(dtype, "")
    arrays._locate_tensor = lambda tensor, name: (backend, tensor)
    torch.cuda.Stream, torch.cuda.stream = lambda device: Finished(), lambda stream: nullcontext()
    torch.cuda.graph_pool_handle = torch.Tensor.record_stream = lambda *arguments: None
    program._pinned = lambda shape, dtype: torch.empty(shape, dtype=dtype)
    program.CudaProgram._run = lambda self, shape: self.forward.launch(shape)


def main(patterns):
    install()
    cases = [case for case in CASES if any(fnmatch(str(case), pattern) for pattern in patterns)]
    failures = 0
    for case in cases:
        start = time.perf_counter()
        try:
            case.run("cuda")
            print(f"ok {case} {time.perf_counter() - start:.1f} s", flush=True)
        except AssertionError as error:
            failures += 1
            print(f"FAILED {case}: {error}", flush=True)
    return int(failures > 0 or not cases)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
