"""A vector type for Numba, so that kernels read as plain Python and name no instruction.

A Vec is a grid of `rows` x `columns` vectors of `lanes` numbers, all in registers. Operators work lane
by lane and broadcast as NumPy's do, so a column times a row is an outer product: a register tile.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from itertools import product, zip_longest
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from tritwise.backends.cpu.simd.language import I32, I64, call_llvm, pointer, primitive


class Vec(types.Type):
    def __init__(self, dtype: types.Type, rows: int, columns: int, lanes: int) -> None:
        self.dtype, self.rows, self.columns, self.lanes = dtype, rows, columns, lanes
        super().__init__(f"Vec({dtype}, {rows}, {columns}, {lanes})")

    def like(self, dtype: types.Type | None = None, lanes: int = 0) -> "Vec":
        return Vec(dtype or self.dtype, self.rows, self.columns, lanes or self.lanes)

    def cells(self) -> Iterable[tuple[int, int]]:
        return product(range(self.rows), range(self.columns))


@register_model(Vec)
class _VecModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vec: Vec) -> None:
        vector = ir.VectorType(manager.lookup(vec.dtype).get_value_type(), vec.lanes)
        super().__init__(manager, vec, ir.ArrayType(vector, vec.rows * vec.columns))


def shuffle(builder: ir.IRBuilder, vector: ir.Value, lanes: Iterable[int], second: Any = None) -> ir.Value:
    order = list(lanes)
    return builder.shuffle_vector(vector, second or vector, ir.VectorType(I32, len(order))(order))


def splat(builder: ir.IRBuilder, scalar: ir.Value, lanes: int) -> ir.Value:
    one = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, I32(0))
    return shuffle(builder, one, [0] * lanes)


def gather(builder: ir.IRBuilder, vectors: Sequence[ir.Value]) -> ir.Value:
    """The value of a Vec with these cells."""
    grid = ir.ArrayType(vectors[0].type, len(vectors))(ir.Undefined)
    for index, vector in enumerate(vectors):
        grid = builder.insert_value(grid, vector, index)
    return grid


def cellwise(result: Vec, operands: Sequence[Any], apply: Callable) -> tuple[Any, Callable]:
    """The primitive that calls apply(builder, *vectors) for each cell, with the operands broadcast."""
    first = next(kind for kind in operands if isinstance(kind, Vec))
    lanes = max(kind.lanes for kind in operands if isinstance(kind, Vec))
    kinds = [kind if isinstance(kind, Vec) else first.dtype for kind in operands]

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        def cell(kind: Any, value: ir.Value, row: int, column: int) -> ir.Value:
            if not isinstance(kind, Vec):
                return splat(builder, context.cast(builder, value, kind, first.dtype), lanes)
            vector = builder.extract_value(value, row % kind.rows * kind.columns + column % kind.columns)
            return vector if kind.lanes == lanes else shuffle(builder, vector, [0] * lanes)

        pairs = list(zip(signature.args, values, strict=True))
        return gather(
            builder, [apply(builder, *(cell(*pair, *at) for pair in pairs)) for at in result.cells()]
        )

    return result(*kinds), emit


def broadcast(*operands: Any) -> Vec:
    vecs = [kind for kind in operands if isinstance(kind, Vec)]
    sizes = zip(*((vec.rows, vec.columns, vec.lanes) for vec in vecs), strict=True)
    return Vec(vecs[0].dtype, *map(max, sizes))


def _suffix(vector: ir.Value) -> str:
    return f"v{vector.type.count}{vector.type.element.intrinsic_name}"


def _define_operator(name: str, real: str, signed: str, unsigned: str = "") -> None:
    def typer(left: Any, right: Any) -> Any:
        if isinstance(left, Vec) or isinstance(right, Vec):
            return broadcast(left, right)

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        dtype = signature.return_type.dtype
        instruction = real if dtype in types.real_domain else signed if dtype.signed else unsigned or signed
        _, emit = cellwise(signature.return_type, signature.args, getattr(ir.IRBuilder, instruction))
        return emit(context, builder, signature, values)

    for function in getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__"):
        type_callable(function)(lambda _: typer)
        for kinds in (Vec, Vec), (Vec, types.Number), (types.Number, Vec):
            lower_builtin(function, *kinds)(lower)


_define_operator("add", "fadd", "add")
_define_operator("sub", "fsub", "sub")
_define_operator("mul", "fmul", "mul")
_define_operator("truediv", "fdiv", "")
_define_operator("and", "", "and_")
_define_operator("or", "", "or_")
_define_operator("lshift", "", "shl")
_define_operator("rshift", "", "ashr", "lshr")


def _less(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    compare = builder.icmp_signed if isinstance(left.type.element, ir.IntType) else builder.fcmp_ordered
    return compare("<", left, right)


@primitive
def zeros(_: Any, dtype: Any, rows: Any, columns: Any, lanes: Any) -> Any:
    vec = Vec(dtype.dtype, rows.literal_value, columns.literal_value, lanes.literal_value)
    return vec(dtype, rows, columns, lanes), lambda context, *_: context.get_value_type(vec)(None)


@primitive
def lane_numbers(_: Any, lanes: Any) -> Any:
    """0, 1, 2, ... as int32."""
    numbers = ir.VectorType(I32, lanes.literal_value)(list(range(lanes.literal_value)))
    return Vec(types.int32, 1, 1, lanes.literal_value)(lanes), lambda _, builder, *__: gather(
        builder, [numbers]
    )


def _places(builder: ir.IRBuilder, kind: ir.Type, address: Any, count: int, stride: Any) -> list[ir.Value]:
    return [pointer(builder, builder.add(address, builder.mul(stride, I64(i))), kind) for i in range(count)]


def _loader(vec: Vec) -> Callable:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        grid, stride = context.get_value_type(vec), values[4] if len(values) > 3 else I64(0)
        places = _places(builder, grid.element, values[1], grid.count, stride)
        return gather(builder, [builder.load(place, align=1) for place in places])

    return emit


@primitive
def load(_: Any, dtype: Any, address: Any, lanes: Any) -> Any:
    """One vector. No load or store needs any alignment."""
    vec = Vec(dtype.dtype, 1, 1, lanes.literal_value)
    return vec(dtype, types.intp, lanes), _loader(vec)


@primitive
def load_across(_: Any, dtype: Any, address: Any, lanes: Any, count: Any, stride: Any) -> Any:
    """A row of `count` vectors that lie `stride` bytes apart."""
    vec = Vec(dtype.dtype, 1, count.literal_value, lanes.literal_value)
    return vec(dtype, types.intp, lanes, count, types.intp), _loader(vec)


@primitive
def load_down(_: Any, dtype: Any, address: Any, lanes: Any, count: Any, stride: Any) -> Any:
    """A column of `count` vectors that lie `stride` bytes apart."""
    vec = Vec(dtype.dtype, count.literal_value, 1, lanes.literal_value)
    return vec(dtype, types.intp, lanes, count, types.intp), _loader(vec)


@primitive
def load_rows(_: Any, dtype: Any, address: Any, lanes: Any, rows: Any, columns: Any, stride: Any) -> Any:
    """The inverse of `store_rows`."""
    vec = Vec(dtype.dtype, rows.literal_value, columns.literal_value, lanes.literal_value)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        starts = _places(builder, context.get_value_type(vec).element, values[1], vec.rows, values[5])
        places = (builder.gep(starts[row], [I64(column)]) for row, column in vec.cells())
        return gather(builder, [builder.load(place, align=1) for place in places])

    return vec(dtype, types.intp, lanes, rows, columns, types.intp), emit


def _store(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
    vec, kind, stride = signature.args[1], values[1].type.element, values[2] if len(values) > 2 else I64(0)
    for row, start in enumerate(_places(builder, kind, values[0], vec.rows, stride)):
        for column in range(vec.columns):
            cell = builder.extract_value(values[1], row * vec.columns + column)
            builder.store(cell, builder.gep(start, [I64(column)]), align=1)


@primitive
def store(_: Any, address: Any, vec: Any) -> Any:
    """Store a Vec of one row."""
    assert vec.rows == 1
    return types.void(types.intp, vec), _store


@primitive
def store_rows(_: Any, address: Any, vec: Any, stride: Any) -> Any:
    """Store each row of a Vec in one piece, `stride` bytes after the row before."""
    return types.void(types.intp, vec, types.intp), _store


def _masked(
    builder: ir.IRBuilder, kind: ir.VectorType, address: ir.Value, count: ir.Value
) -> tuple[Any, ...]:
    """The suffix of LLVM's masked load or store, then its pointer, alignment and mask."""
    numbers = ir.VectorType(I32, kind.count)(list(range(kind.count)))
    mask = builder.icmp_signed("<", numbers, splat(builder, builder.trunc(count, I32), kind.count))
    return f"v{kind.count}{kind.element.intrinsic_name}.p0", pointer(builder, address, kind), I32(1), mask


@primitive
def load_first(_: Any, dtype: Any, address: Any, lanes: Any, count: Any) -> Any:
    """One vector, of which only the first `count` lanes are read; the rest are 0."""
    vec = Vec(dtype.dtype, 1, 1, lanes.literal_value)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        kind = context.get_value_type(vec).element
        suffix, *operands = _masked(builder, kind, values[1], values[3])
        return gather(
            builder, [call_llvm(builder, f"llvm.masked.load.{suffix}", kind, *operands, kind(None))]
        )

    return vec(dtype, types.intp, lanes, types.intp), emit


@primitive
def store_first(_: Any, address: Any, vec: Any, count: Any) -> Any:
    """The first `count` lanes of one vector."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        vector = builder.extract_value(values[1], 0)
        suffix, *operands = _masked(builder, vector.type, values[0], values[2])
        call_llvm(builder, f"llvm.masked.store.{suffix}", ir.VoidType(), vector, *operands)

    return types.void(types.intp, vec, types.intp), emit


@primitive
def fma(_: Any, x: Any, y: Any, z: Any) -> Any:
    """x * y + z, fused where the processor can."""

    def apply(builder: ir.IRBuilder, *vectors: ir.Value) -> ir.Value:
        return call_llvm(builder, f"llvm.fmuladd.{_suffix(vectors[0])}", vectors[0].type, *vectors)

    return cellwise(broadcast(x, y, z), (x, y, z), apply)


@primitive
def maximum(_: Any, x: Any, y: Any) -> Any:
    """A NaN in x comes through, here and in `minimum`; one in y does not."""
    return cellwise(broadcast(x, y), (x, y), lambda b, x, y: b.select(_less(b, x, y), y, x))


@primitive
def minimum(_: Any, x: Any, y: Any) -> Any:
    return cellwise(broadcast(x, y), (x, y), lambda b, x, y: b.select(_less(b, y, x), y, x))


@primitive
def where_less(_: Any, x: Any, y: Any, then: Any, otherwise: Any) -> Any:
    """np.where(x < y, then, otherwise). Scalars take the type of x."""
    result = broadcast(x, y, then, otherwise).like(then.dtype if isinstance(then, Vec) else None)
    return cellwise(result, (x, y, then, otherwise), lambda b, x, y, *pair: b.select(_less(b, x, y), *pair))


def _retype(vec: Vec, dtype: Any, instruction: str, lanes: int) -> Any:
    result = vec.like(dtype.dtype, lanes)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        grid = context.get_value_type(result)
        cells = (builder.extract_value(values[0], index) for index in range(grid.count))
        return gather(builder, [getattr(builder, instruction)(cell, grid.element) for cell in cells])

    return result(vec, dtype), emit


@primitive
def convert(_: Any, vec: Any, dtype: Any) -> Any:
    """Integers as float32, or as integers of another width."""
    narrower = dtype.dtype.bitwidth < vec.dtype.bitwidth
    instruction = "trunc" if narrower else "sext" if vec.dtype.signed else "zext"
    return _retype(vec, dtype, "sitofp" if dtype.dtype == types.float32 else instruction, vec.lanes)


@primitive
def view(_: Any, vec: Any, dtype: Any) -> Any:
    """The same bits as another type."""
    return _retype(vec, dtype, "bitcast", vec.lanes * vec.dtype.bitwidth // dtype.dtype.bitwidth)


def _reorder(vec: Vec, order: Sequence[int], *literals: Any) -> Any:
    """The literals stay in the signature, which is all that Numba tells two primitives apart by."""
    result = vec.like(lanes=len(order))

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        cells = (builder.extract_value(values[0], index) for index in range(vec.rows * vec.columns))
        return gather(builder, [shuffle(builder, cell, order) for cell in cells])

    return result(vec, *literals), emit


@primitive
def every_other(_: Any, vec: Any, first: Any) -> Any:
    """vec[first::2]."""
    return _reorder(vec, range(first.literal_value, vec.lanes, 2), first)


@primitive
def partners(_: Any, vec: Any, distance: Any) -> Any:
    """Lane i gets lane i ^ distance."""
    return _reorder(vec, [i ^ distance.literal_value for i in range(vec.lanes)], distance)


@primitive
def deal(_: Any, vec: Any, hands: Any, cards: Any) -> Any:
    """vec.reshape(-1, cards, hands).swapaxes(1, 2).ravel()."""
    count, each = hands.literal_value, cards.literal_value
    starts = range(0, vec.lanes, count * each)
    order = [start + card * count + hand for start in starts for hand in range(count) for card in range(each)]
    return _reorder(vec, order, hands, cards)


@primitive
def transpose(_: Any, vec: Any) -> Any:
    """A column of as many vectors as they have lanes, mirrored at its diagonal."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        rows, lanes = [builder.extract_value(values[0], index) for index in range(vec.rows)], range(vec.lanes)
        for size in (1 << bit for bit in range(vec.lanes.bit_length() - 1)):  # swap squares of each size
            upper = [i - size + vec.lanes if i & size else i for i in lanes]
            lower = [i + vec.lanes if i & size else i + size for i in lanes]
            pairs = [(rows[i & ~size], lower if i & size else upper, rows[i | size]) for i in lanes]
            rows = [shuffle(builder, *pair) for pair in pairs]
        return gather(builder, rows)

    return vec(vec), emit


@primitive
def lane(_: Any, vec: Any, index: Any) -> Any:
    """A scalar from the first cell."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.extract_element(builder.extract_value(values[0], 0), values[1])

    return vec.dtype(vec, types.intp), emit


def _fold(vec: Vec, combine: Callable) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        vector = builder.extract_value(values[0], 0)
        while half := vector.type.count // 2:
            vector = combine(builder, *(shuffle(builder, vector, range(i, i + half)) for i in (0, half)))
        return builder.extract_element(vector, I32(0))

    assert vec.rows == vec.columns == 1
    return vec.dtype(vec), emit


@primitive
def sum_of(_: Any, vec: Any) -> Any:
    """The sum of one vector's lanes, always in the same order."""
    return _fold(vec, ir.IRBuilder.fadd if vec.dtype == types.float32 else ir.IRBuilder.add)


@primitive
def max_of(_: Any, vec: Any) -> Any:
    return _fold(vec, lambda builder, x, y: builder.select(_less(builder, x, y), y, x))


@primitive
def sums_of(_: Any, vec: Any) -> Any:
    """The `sum_of` each float32 cell, bit for bit, side by side in a row of as few vectors as hold them."""
    result = Vec(vec.dtype, 1, -(-vec.rows * vec.columns // vec.lanes), vec.lanes)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        cells, half = [builder.extract_value(values[0], i) for i in range(vec.rows * vec.columns)], vec.lanes
        while half := half // 2:  # two vectors of sums become one, in which each has half as many terms
            orders = [[i for i in range(2 * vec.lanes) if i & half == side] for side in (0, half)]
            pairs = zip_longest(cells[::2], cells[1::2])
            cells = [builder.fadd(*(shuffle(builder, a, order, b) for order in orders)) for a, b in pairs]
        return gather(builder, cells)

    return result(vec), emit
