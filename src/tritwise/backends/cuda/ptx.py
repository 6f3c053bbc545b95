"""The instructions that Triton has no word for. No other module holds assembly.

None lets one element of a tensor affect another, so their meaning cannot depend on the layout that the
compiler picks. Loads and stores made here leave a tensor's layout alone, where `tl.load` would impose its
own and cost a trip through shared memory.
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
def finish_products(ASYNCHRONOUS: tl.constexpr) -> None:
    """Wait until Hopper's tensor cores have finished what they were given.

    They read an operand in registers while later instructions run. Triton 3.6 lets the next round of a loop
    overwrite it too early, which spoils a sum now and then.
    """
    if ASYNCHRONOUS:
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def load_chunk(pointer: tl.tensor) -> tl.tuple:
    """16 bytes that are read only once, as four words. L2 drops them first, and so keeps code and cache."""
    code: tl.constexpr = (
        "{ .reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once, 1.0;"
        " ld.global.L1::no_allocate.L2::cache_hint.v4.b32 {$0, $1, $2, $3}, [$4], once; }"
    )
    return tl.inline_asm_elementwise(code, "=r,=r,=r,=r,l", [pointer], (tl.int32,) * 4, False, 1)


@triton.jit
def prefetch(pointer: tl.tensor) -> None:
    """Into L2. It is safe before `wait`, since a later write still reaches the reader."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointer], tl.int32, False, 1)


@triton.jit
def load_words(pointer: tl.tensor, live: tl.tensor, ONCE: tl.constexpr) -> tl.tuple:
    """16 bytes as four words, or zeros where not `live`. What is read only ONCE stays out of L1."""
    hint: tl.constexpr = ".L1::no_allocate" if ONCE else ""
    code: tl.constexpr = (
        "{ .reg .pred p; setp.ne.b32 p, $5, 0; mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;"
        f" @p ld.global{hint}.v4.b32 {{$0, $1, $2, $3}}, [$4]; }}"
    )
    operands = [pointer, live.to(tl.int32)]
    return tl.inline_asm_elementwise(code, "=&r,=&r,=&r,=&r,l,r", operands, (tl.int32,) * 4, False, 1)


@triton.jit
def load(pointer: tl.tensor, live: tl.tensor) -> tl.tensor:
    """A float of any type as float32, or 0 where not `live`."""
    WIDE: tl.constexpr = pointer.dtype.element_ty == tl.float32
    BITS: tl.constexpr = 32 if WIDE else 16
    code: tl.constexpr = (
        f"{{ .reg .pred p; setp.ne.b32 p, $2, 0; mov.b{BITS} $0, 0; @p ld.global.b{BITS} $0, [$1]; }}"
    )
    operands = [pointer, live.to(tl.int32)]
    bits = tl.inline_asm_elementwise(
        code, "=&r,l,r" if WIDE else "=&h,l,r", operands, tl.int32 if WIDE else tl.int16, False, 1
    )
    return bits.to(pointer.dtype.element_ty, bitcast=True).to(tl.float32)


@triton.jit
def store(pointer: tl.tensor, value: tl.tensor, live: tl.tensor, ADD: tl.constexpr) -> None:
    """Store a float where `live`, or ADD it to a float32. To add, no two threads may hold one element."""
    WIDE: tl.constexpr = pointer.dtype.element_ty == tl.float32
    verb: tl.constexpr = "red.global.add.f32" if ADD else "st.global.b32" if WIDE else "st.global.b16"
    code: tl.constexpr = f"{{ .reg .pred p; setp.ne.b32 p, $3, 0; @p {verb} [$1], $2; }}"
    bits = value.to(pointer.dtype.element_ty).to(tl.int32 if WIDE else tl.int16, bitcast=True)
    operands = [pointer, bits, live.to(tl.int32)]
    tl.inline_asm_elementwise(code, "=r,l,r,r" if WIDE else "=r,l,h,r", operands, tl.int32, False, 1)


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
def start_copy(address: tl.tensor, pointer: tl.tensor) -> None:
    """16 bytes into shared memory, by way of no register."""
    code: tl.constexpr = "cp.async.cg.shared.global [$1], [$2], 16;"
    tl.inline_asm_elementwise(code, "=r,r,l", [address, pointer], tl.int32, False, 1)


@triton.jit
def finish_copies() -> None:
    """Wait for this thread's own."""
    tl.inline_asm_elementwise("cp.async.wait_all;", "=r", [], tl.int32, False, 1)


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


@triton.constexpr_function
def _add_code(byte: int, bits: int, sums: int) -> str:
    fields, lines = 8 // bits, []
    for bit in range(8):
        field = bit // bits
        total = field * (sums // bits) // fields * bits + bit % bits
        lines.append(f"and.b32 t, ${2 * sums + fields}, {1 << 8 * byte + bit}; setp.ne.b32 p, t, 0;")
        lines.append(f"@p add.f32 ${total}, ${total}, ${2 * sums + field};")
    return "{ .reg .pred p; .reg .b32 t; " + " ".join(lines) + " }"


@triton.constexpr_function
def _add_constraints(sums: int, inputs: int) -> str:
    return ",".join(["=&r"] * sums + [str(tied) for tied in range(sums)] + ["r"] * inputs)


@triton.jit
def add_where_set(sums: tl.tuple, x: tl.tuple, word: tl.tensor, BYTE: tl.constexpr) -> tl.tuple:
    """Add each field's x to one of `sums` [groups, bits of a code] for each bit that is set in a byte.

    Side by side like this, seven of the eight tests become one instruction.
    """
    code: tl.constexpr = _add_code(BYTE, 8 // len(x), len(sums))
    constraints: tl.constexpr = _add_constraints(len(sums), len(x) + 1)
    return tl.inline_asm_elementwise(
        code, constraints, sums + x + (word,), (tl.float32,) * len(sums), True, 1
    )


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """In one instruction, for x of ordinary size."""
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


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
def half_levels(word: tl.tensor, SHIFT: tl.constexpr, scale: tl.tensor, W: tl.constexpr) -> tl.tuple:
    """The float16 levels of the codes at bit SHIFT of a word's halves, times `scale` unless that is None.

    A code laid into a float whose bit there is worth the stride needs only a subtraction.
    """
    UNIT: tl.constexpr = SHIFT - W.stride + 1  # the bit that is worth 1
    BASE: tl.constexpr = 25 - UNIT << 10
    MASK: tl.constexpr = (1 << W.bits) - 1 << SHIFT
    levels: tl.constexpr = (
        f"{{ .reg .b32 v, c; lop3.b32 v, $2, {MASK * 0x10001}, {BASE * 0x10001}, 0xEA;"
        f" mov.b32 c, {(BASE + (W.zero << UNIT)) * 0x10001}; sub.f16x2 v, v, c;"
    )
    if scale is None:
        plain: tl.constexpr = levels + " mov.b32 {$0, $1}, v; }"
        pair = tl.inline_asm_elementwise(plain, "=h,=h,r", [word], (tl.float16,) * 2, True, 1)
    else:
        scaled: tl.constexpr = levels + " mov.b32 c, {$3, $3}; mul.f16x2 v, v, c; mov.b32 {$0, $1}, v; }"
        pair = tl.inline_asm_elementwise(scaled, "=h,=h,r,h", [word, scale], (tl.float16,) * 2, True, 1)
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
