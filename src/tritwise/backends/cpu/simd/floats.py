"""Vectors of float32 from and to memory of any float type and stride, and the exponential."""

from typing import Any

import numpy as np
from llvmlite import ir
from ml_dtypes import bfloat16
from numba import float32, int32, uint16, uint32

from tritwise.backends.cpu.simd.isa import HAS_HALF, HAS_PAIRS
from tritwise.backends.cpu.simd.language import I16, call_llvm, get, helper, inline, primitive, put
from tritwise.backends.cpu.simd.vector import (
    Vec,
    broadcast,
    cellwise,
    convert,
    fma,
    lane,
    lane_numbers,
    load,
    load_first,
    maximum,
    minimum,
    store,
    store_first,
    view,
    where_less,
    zeros,
)

F32, F16, BF16 = range(3)
KINDS = {np.dtype(np.float32): F32, np.dtype(np.float16): F16, np.dtype(bfloat16): BF16}
WIDTH = 16  # lanes that `load_floats` and `store_floats` move
ROUNDER = 1.5 * 2**23  # adding it rounds to a whole number, ties to even, and leaves that in the low bits
ROUNDER_BITS = 0x4B400000
INFINITY_BITS = 0x7F800000


@primitive
def _extend_half(_: Any, bits: Any) -> Any:
    halves, floats = (ir.VectorType(kind, bits.lanes) for kind in (ir.HalfType(), ir.FloatType()))
    return cellwise(bits.like(float32), (bits,), lambda b, x: b.fpext(b.bitcast(x, halves), floats))


@primitive
def _round_half(_: Any, x: Any) -> Any:
    halves, bits = (ir.VectorType(kind, x.lanes) for kind in (ir.HalfType(), I16))
    return cellwise(x.like(uint16), (x,), lambda b, x: b.bitcast(b.fptrunc(x, halves), bits))


@inline
def _extend_half_by_bits(bits: Vec) -> Vec:
    words = convert(bits, int32)
    moved = (words & 0x7FFF) << 13
    finite = view(view(moved, float32) * 2.0**112, int32)
    return view(where_less(moved, 0x7C00 << 13, finite, moved | INFINITY_BITS) | (words >> 15 << 31), float32)


@inline
def _round_half_by_bits(x: Vec) -> Vec:
    size = magnitude_bits(x)
    subnormal = view(view(size, float32) + 0.5, int32) & 0x7FF  # 0.5's last place is float16's smallest
    normal = minimum((size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13, 0x7C00)
    rounded = where_less(size, 113 << 23, subnormal, where_less(size, INFINITY_BITS + 1, normal, 0x7E00))
    return convert(rounded | (view(x, int32) >> 16 & 0x8000), uint16)


# Without the instructions, LLVM would call a library that the JIT does not have.
from_half = _extend_half if HAS_HALF else _extend_half_by_bits
to_half = _round_half if HAS_HALF else _round_half_by_bits


class _Bfloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


@primitive
def _fma_pairs(_: Any, x: Any, y: Any, z: Any) -> Any:
    """`fma` where each lane of x and y holds two bfloat16, and both products count. Subnormals are 0."""
    pairs = ir.VectorType(_Bfloat(), 2 * z.lanes)

    def apply(b: ir.IRBuilder, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        return call_llvm(b, name, z.type, z, b.bitcast(x, pairs), b.bitcast(y, pairs))

    return cellwise(broadcast(x, y, z), (x, y, z), apply)


@primitive
def _narrow_normal(_: Any, x: Any, kind: Any) -> Any:
    """`narrow` to bfloat16 in one instruction, which takes subnormals as 0."""
    halves, bits = (ir.VectorType(each, x.lanes) for each in (_Bfloat(), I16))
    name = "llvm.x86.avx512bf16.cvtneps2bf16.512"
    return cellwise(x.like(uint16), (x, kind), lambda b, x, _: b.bitcast(call_llvm(b, name, halves, x), bits))


@inline
def magnitude_bits(x: Vec) -> Vec:
    """Integers that order as |x| does, with infinity and then NaN on top."""
    return view(x, int32) & 0x7FFFFFFF


@inline
def size_of(kind: int) -> int:
    return 4 if kind == F32 else 2


@inline
def widen(bits: Vec, kind: int) -> Vec:
    return from_half(bits) if kind == F16 else view(convert(bits, uint32) << 16, float32)


@inline
def narrow(x: Vec, kind: int) -> Vec:
    if kind == F16:
        return to_half(x)
    bits = view(x, int32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return convert(where_less(magnitude_bits(x), INFINITY_BITS + 1, rounded, 0x7FC0), uint16)


# Without the instructions no tile is paired, but its branches are still compiled.
fma_pairs, narrow_normal = (_fma_pairs, _narrow_normal) if HAS_PAIRS else (fma, narrow)


@inline
def load_floats(address: int, kind: int, stride: int, count: int) -> Vec:
    """WIDTH values that lie `stride` bytes apart. Only the first `count` are read; the rest are 0."""
    if count <= 0:  # the address may lie nowhere, where even an empty masked load is slow
        return zeros(float32, 1, 1, WIDTH)
    if count >= WIDTH:
        if kind == F32:
            if stride == 4:
                return load(float32, address, WIDTH)
        elif stride == 2:
            return widen(load(uint16, address, WIDTH), kind)
    return _load_some(address, kind, stride, count)


@helper
def _load_some(address: int, kind: int, stride: int, count: int) -> Vec:
    if kind == F32 and stride == 4:
        return load_first(float32, address, WIDTH, count)
    if kind != F32 and stride == 2:
        return widen(load_first(uint16, address, WIDTH, count), kind)
    bits = zeros(int32, 1, 1, WIDTH)
    for i in range(min(count, WIDTH)):
        at = address + i * stride
        bits = where_less(
            lane_numbers(WIDTH), i, bits, get(int32, at) if kind == F32 else int32(get(uint16, at))
        )
    bits = where_less(lane_numbers(WIDTH), min(count, WIDTH), bits, 0)
    return view(bits, float32) if kind == F32 else widen(convert(bits, uint16), kind)


@inline
def store_floats(address: int, kind: int, stride: int, count: int, x: Vec) -> None:
    """The first `count` of WIDTH values, `stride` bytes apart."""
    if count >= WIDTH and kind == F32 and stride == 4:
        store(address, x)
    elif count >= WIDTH and kind != F32 and stride == 2:
        store(address, narrow(x, kind))
    else:
        _store_some(address, kind, stride, min(count, WIDTH), x)


@helper
def _store_some(address: int, kind: int, stride: int, count: int, x: Vec) -> None:
    store_some(address, kind, stride, count, x)


@inline
def store_some(address: int, kind: int, stride: int, count: int, x: Vec) -> None:
    """`store_floats`, where `count` is usually below WIDTH and never above."""
    if kind == F32 and stride == 4:
        store_first(address, x, count)
    elif kind != F32 and stride == 2:
        store_first(address, narrow(x, kind), count)
    elif kind == F32:
        for i in range(count):
            put(float32, address + i * stride, lane(x, i))
    else:
        bits = narrow(x, kind)
        for i in range(count):
            put(uint16, address + i * stride, lane(bits, i))


@helper
def read_row(target: int, padded: int, source: int, kind: int, stride: int, count: int) -> None:
    """Copy `count` values as float32, then zeros up to `padded`, a multiple of WIDTH."""
    done = count // WIDTH * WIDTH if stride == size_of(kind) else 0
    for i in range(0, done, WIDTH):
        at = source + i * stride
        store(
            target + 4 * i, load(float32, at, WIDTH) if kind == F32 else widen(load(uint16, at, WIDTH), kind)
        )
    for i in range(done, padded, WIDTH):
        store(target + 4 * i, load_floats(source + i * stride, kind, stride, count - i))


@inline
def exp(x: Vec) -> Vec:
    """Within 3e-7 of e**x, relatively. Results stop falling at 1e-38 and rising at 1e38; NaN stays."""
    x = minimum(maximum(x, -87.0), 88.0)
    shifted = fma(x, 1.4426950408889634, ROUNDER)
    whole = shifted - ROUNDER
    r = fma(whole, 2.1219444e-4, fma(whole, -0.693359375, x))  # x - whole * log(2), in two parts
    series = fma(fma(fma(fma(fma(fma(r, 1 / 720, 1 / 120), r, 1 / 24), r, 1 / 6), r, 0.5), r, 1.0), r, 1.0)
    return series * view((view(shifted, int32) + 127) << 23, float32)


@inline
def sigmoid(x: Any) -> Any:
    return 1.0 / (exp(0.0 - x) + 1.0)
