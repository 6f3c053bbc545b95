"""What kernels need beyond plain Numba: compile-time constants, argument records, helpers and memory."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import AOTCPUCodegen
from numba.core.compiler import Flags, compile_extra
from numba.core.imputils import lower_constant
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr, infer_global
from numba.extending import (
    intrinsic,
    lower_builtin,
    lower_getattr_generic,
    models,
    register_model,
    typeof_impl,
)

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
OPTIONS = {"error_model": "numpy", "_nrt": False}  # kernels neither raise nor allocate


def primitive(typer: Callable) -> Any:
    """Declares an operation by a function from argument types to (signature, emitter of LLVM code)."""
    return intrinsic(prefer_literal=True)(typer)


def inline[Function: Callable](function: Function) -> Function:
    """Makes a function callable from kernels, and inlines it there."""
    return _subroutine(function, always_inline=True)


def helper[Function: Callable](function: Function) -> Function:
    """Makes a function callable from kernels. For rare paths, which should not swell their callers."""
    return _subroutine(function, always_inline=False)


def _subroutine[Function: Callable](function: Function, always_inline: bool) -> Function:
    """Like Numba's `register_jitable`, but the function only ever becomes machine code inside a kernel.

    Numba would run LLVM's code generator on it alone, and then link the IR as that left it. There an
    address may have become an offset from another integer, and the optimiser deletes the access when that
    one turns out to be 0. An ahead-of-time library stops short of the code generator, and is quicker too.
    """

    @cache
    def compile_for(*arguments: types.Type) -> Any:
        flags: Any = Flags()
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
        flags.nrt, flags.error_model, flags.forceinline = False, "numpy", always_inline
        library = _ahead_of_time().create_library(function.__name__)
        contexts = cpu_target.typing_context, cpu_target.target_context
        return compile_extra(*contexts, function, arguments, None, flags, {}, library)

    class Template(AbstractTemplate):
        key = function

        def generic(self, arguments: Any, keywords: Any) -> Any:
            assert not keywords
            return compile_for(*map(types.unliteral, arguments)).signature

    @lower_builtin(function, types.VarArg(types.Any))
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        result = compile_for(*signature.args)
        context.add_linking_libs([result.library])
        return context.call_internal(builder, result.fndesc, signature, values)

    infer_global(function, types.Function(Template))
    return function


@cache
def _ahead_of_time() -> AOTCPUCodegen:
    return AOTCPUCodegen("tritwise")


def call_llvm(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def pointer(builder: ir.IRBuilder, address: ir.Value, kind: ir.Type, offset: int = 0) -> ir.Value:
    start = builder.inttoptr(address, I8.as_pointer())
    return builder.bitcast(builder.gep(start, [I64(offset)]), kind.as_pointer())


class Static:
    """Base of frozen dataclasses that kernels take at compile time: their attributes are constants."""


class StaticType(types.Dummy):
    def __init__(self, value: Static) -> None:
        self.value = value
        super().__init__(repr(value))


register_model(StaticType)(models.OpaqueModel)
typeof_impl.register(Static)(lambda value, _: StaticType(value))
lower_constant(StaticType)(lambda context, *_: context.get_dummy_value())


@infer_getattr
class _StaticAttributes(AttributeTemplate):
    key = StaticType

    def generic_resolve(self, static: StaticType, name: str) -> types.Type:
        return types.IntegerLiteral(int(getattr(static.value, name)))


@lower_getattr_generic(StaticType)
def _static_attribute(context: Any, builder: Any, static: StaticType, _: Any, name: str) -> ir.Value:
    return I64(int(getattr(static.value, name)))


def joined_record(name: str, fields: list[tuple[str, type]]) -> Any:
    """A NamedTuple whose fields come in part from shared lists, which a type checker cannot follow."""
    return NamedTuple(name, fields)


def field_is_float(record: type) -> Sequence[bool]:
    """Arguments are NamedTuples of int and float, which lie in memory as int64 and float64."""
    return [kind is float for kind in record.__annotations__.values()]


@primitive
def read(_: Any, record: Any, address: Any) -> Any:
    """The NamedTuple of class `record` at `address`."""
    fields = [types.float64 if real else types.int64 for real in field_is_float(record.instance_class)]
    result = types.BaseTuple.from_types(fields, record.instance_class)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        kinds = enumerate(map(context.get_value_type, fields))
        loaded = [builder.load(pointer(builder, values[1], kind, 8 * index)) for index, kind in kinds]
        return context.make_tuple(builder, result, loaded)

    return result(record, types.intp), emit


@primitive
def get(_: Any, dtype: Any, address: Any) -> Any:
    """The scalar at `address`."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.load(pointer(builder, values[1], context.get_value_type(dtype.dtype)), align=1)

    return dtype.dtype(dtype, types.intp), emit


@primitive
def put(_: Any, dtype: Any, address: Any, value: Any) -> Any:
    """Store a scalar as `dtype`."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        builder.store(values[2], pointer(builder, values[1], values[2].type), align=1)

    return types.void(dtype, types.intp, dtype.dtype), emit


def emit_prefetch(builder: ir.IRBuilder, place: ir.Value) -> None:
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), place, I32(0), I32(3), I32(1))


@primitive
def prefetch(_: Any, address: Any) -> Any:
    """Start to load a cache line. Any address is safe."""
    return types.void(types.intp), lambda _, b, __, values: emit_prefetch(b, pointer(b, values[0], I8))
