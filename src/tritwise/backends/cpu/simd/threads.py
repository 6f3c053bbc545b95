"""Atomic counters and calls through addresses, for the thread pool."""

from typing import Any

from llvmlite import binding, ir
from numba import types

from tritwise.backends.cpu.simd.language import I32, I64, call_llvm, pointer, primitive


@primitive
def peek(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.load_atomic(pointer(builder, values[0], I64), "acquire", 8)

    return types.int64(types.intp), emit


@primitive
def publish(_: Any, address: Any, value: Any) -> Any:
    """Whoever peeks this value also sees all that this thread wrote before."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        builder.store_atomic(values[1], pointer(builder, values[0], I64), "release", 8)

    return types.void(types.intp, types.int64), emit


@primitive
def exchange_if(_: Any, address: Any, seen: Any, value: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        outcome = builder.cmpxchg(pointer(builder, values[0], I64), *values[1:], "acq_rel", "acquire")
        return builder.extract_value(outcome, 1)

    return types.boolean(types.intp, types.int64, types.int64), emit


@primitive
def fetch_add(_: Any, address: Any, amount: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.atomic_rmw("add", pointer(builder, values[0], I64), values[1], "acq_rel")

    return types.int64(types.intp, types.int64), emit


@primitive
def pause(_: Any) -> Any:
    """Wait some tens of cycles, leaving the core to its other hardware thread."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        triple = binding.get_process_triple()
        if triple.startswith("x86_64"):
            call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())
        elif triple.startswith(("aarch64", "arm64")):
            call_llvm(builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))

    return types.void(), emit


@primitive
def call(_: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at `address` with a tuple of integers, and ignore its result."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        function = builder.inttoptr(
            values[0], ir.FunctionType(ir.VoidType(), [I64] * len(arguments)).as_pointer()
        )
        builder.call(function, [builder.extract_value(values[1], i) for i in range(len(arguments))])

    return types.void(types.intp, arguments), emit
