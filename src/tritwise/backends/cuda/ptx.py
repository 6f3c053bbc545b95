"""The instructions that Triton has no word for. No other module holds assembly.

None lets one element of a tensor affect another, so their meaning cannot depend on the layout that the
compiler picks. Loads made here leave a tensor's layout alone, where `tl.load` would impose its own.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it rounds to even, and leaves the integer in the low bits


@triton.jit
def release(HOPPER: tl.constexpr) -> None:
    """Let the next kernel start, and load its weights while this one works."""
    if HOPPER:
        gdc_launch_dependents()


@triton.jit
def wait(HOPPER: tl.constexpr) -> None:
    """Wait until all earlier kernels have finished, and their results can be read."""
    if HOPPER:
        gdc_wait()


@triton.jit
def prefetch(pointer: tl.tensor, size: tl.tensor, HOPPER: tl.constexpr) -> None:
    """Start bringing `size` bytes into L2, if that is above 0. Both are multiples of 16."""
    if HOPPER:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; setp.gt.and.s32 p, $2, 0, p;"
            " @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
            "=&r,l,r",
            [pointer, tl.cast(size, tl.int32)],
            tl.int32,
            False,
            1,
        )


@triton.jit
def load_chunk(pointer: tl.tensor) -> tl.tuple:
    """16 bytes that are read only once, as four words."""
    code: tl.constexpr = "ld.global.L1::no_allocate.v4.b32 {$0, $1, $2, $3}, [$4];"
    return tl.inline_asm_elementwise(code, "=r,=r,=r,=r,l", [pointer], (tl.int32,) * 4, False, 1)


@triton.jit
def load_constant(pointer: tl.tensor) -> tl.tensor:
    """A float that no kernel writes."""
    if pointer.dtype.element_ty == tl.float16:
        value = tl.inline_asm_elementwise("ld.global.b16 $0, [$1];", "=h,l", [pointer], tl.float16, True, 1)
    else:
        value = tl.inline_asm_elementwise("ld.global.b32 $0, [$1];", "=r,l", [pointer], tl.float32, True, 1)
    return value


@triton.jit
def shared_memory(SIZE: tl.constexpr) -> tl.tensor:
    """The address of SIZE bytes that the threads of a program share."""
    code: tl.constexpr = f"{{ .shared .align 16 .b8 staged[{SIZE}]; mov.u32 $0, staged; }}"
    return tl.inline_asm_elementwise(code, "=r", [], tl.int32, False, 1)


@triton.jit
def store_shared(address: tl.tensor, value: tl.tensor) -> None:
    word = value.to(tl.int32, bitcast=True)
    tl.inline_asm_elementwise("st.shared.b32 [$1], $2;", "=r,r,r", [address, word], tl.int32, False, 1)


@triton.jit
def load_shared2(address: tl.tensor) -> tl.tuple:
    code: tl.constexpr = "ld.shared.v2.b32 {$0, $1}, [$2];"
    return tl.inline_asm_elementwise(code, "=r,=r,r", [address], (tl.int32,) * 2, False, 1)


@triton.jit
def load_shared4(address: tl.tensor) -> tl.tuple:
    code: tl.constexpr = "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];"
    return tl.inline_asm_elementwise(code, "=r,=r,=r,=r,r", [address], (tl.int32,) * 4, False, 1)


@triton.jit
def dot4(unsigned: tl.tensor, signed: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total` plus the dot product of two words of four bytes."""
    code: tl.constexpr = "dp4a.u32.s32 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(code, "=r,r,r,r", [unsigned, signed, total], tl.int32, True, 1)


@triton.jit
def mask_or(word: tl.tensor, mask: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """word & mask | bits in one instruction; the compiler takes two when both are constants."""
    code: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0xEA;"
    operands = [word, tl.cast(mask, tl.int32), tl.cast(bits, tl.int32)]
    return tl.inline_asm_elementwise(code, "=r,r,r,r", operands, tl.int32, True, 1)


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """A rounded float32 product, which is never fused into an addition."""
    return tl.inline_asm_elementwise("mul.rn.f32 $0, $1, $2;", "=r,r,r", [a, b], tl.float32, True, 1)


@triton.jit
def signed_levels(codes: tl.tensor, FIELD: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    """The int8 level of one field of each byte. With its top bit set, no byte borrows from a neighbour."""
    code: tl.constexpr = (
        f"shr.b32 $0, $1, {W.bits * FIELD}; and.b32 $0, $0, {((1 << W.bits) - 1) * 0x01010101};"
        f" mad.lo.u32 $0, $0, {W.stride}, {(128 - W.zero) * 0x01010101}; xor.b32 $0, $0, 0x80808080;"
    )
    return tl.inline_asm_elementwise(code, "=r,r", [codes], tl.int8, True, 4)


@triton.jit
def byte_pair(word: tl.tensor, PAIR: tl.constexpr, ZERO: tl.constexpr, scale: tl.tensor) -> tl.tuple:
    """(byte - ZERO) * scale in float16, for bytes 2 * PAIR and the next. `scale` may be None.

    A byte below 0x64 in a float16's upper half spells 1024 + byte.
    """
    levels: tl.constexpr = (
        f"{{ .reg .b32 v, c; prmt.b32 v, 0x64646464, $2, {0x0504 + 0x202 * PAIR};"
        f" mov.b32 c, {(0x6400 + ZERO) * 0x10001}; sub.f16x2 v, v, c;"
    )
    if scale is None:
        code: tl.constexpr = levels + " mov.b32 {$0, $1}, v; }"
        pair = tl.inline_asm_elementwise(code, "=h,=h,r", [word], (tl.float16,) * 2, True, 1)
    else:
        code: tl.constexpr = levels + " mov.b32 c, {$3, $3}; mul.f16x2 v, v, c; mov.b32 {$0, $1}, v; }"
        pair = tl.inline_asm_elementwise(code, "=h,=h,r,h", [word, scale], (tl.float16,) * 2, True, 1)
    return pair


@triton.jit
def sine_cosine(angle: tl.tensor) -> tl.tuple:
    """Within 1e-6 for angles up to a million: whole turns are taken off in two exact steps."""
    turns = tl.floor(angle * 0.15915494309189535 + 0.5)
    rest = tl.fma(turns, 1.7484555314695172e-07, tl.fma(turns, -6.2831854820251465, angle))
    code: tl.constexpr = "sin.approx.f32 $0, $2; cos.approx.f32 $1, $2;"
    return tl.inline_asm_elementwise(code, "=&r,=r,r", [rest], (tl.float32,) * 2, True, 1)


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Unlike `tl.max`, a reduction by this keeps a NaN."""
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
