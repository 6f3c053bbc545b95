"""Cuts operands into pieces that a shader can bind, and copies those that cannot be cut."""

from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from math import prod
from typing import Any

from tritwise.backends.webgpu.array import WebGpuArray
from tritwise.backends.webgpu.native import Dispatch
from tritwise.backends.webgpu.shaders import MAX_RANK, Shaders, leading_axes, window
from tritwise.errors import DeviceError

Axes = Sequence[Hashable]  # a name for each axis of an operand; None for one that must stay whole
SUMMED = "k"
COPY_THREADS = 64


def row_count(array: WebGpuArray) -> int:
    return prod(array.shape[:-1])


def split(
    limit: int, *operands: tuple[Any, Axes], most_rows: int = 1 << 30, resumed: bool = False
) -> Iterator[tuple[Any, ...]]:
    """Halve axes, in every operand that has them, until each operand fits in `limit` bytes.

    Yields the pieces, and last whether they resume a sum along SUMMED. An operand may be None.
    """
    for array, axes in operands:
        if array is not None and (axis := _axis_to_halve(array, axes, limit, most_rows)) is not None:
            name, middle = axes[axis], array.shape[axis] // 2
            middle -= middle % 8 * (middle > 8)  # halves stay aligned
            for half in slice(middle), slice(middle, None):
                parts = [(_cut(each, names, name, half), names) for each, names in operands]
                later = name == SUMMED and half.start is not None
                yield from split(limit, *parts, most_rows=most_rows, resumed=resumed or later)
            return
    yield *(array for array, _ in operands), resumed


def _cut(array: Any, axes: Axes, name: Hashable, part: slice) -> Any:
    return None if array is None else array[tuple(part if axis == name else slice(None) for axis in axes)]


def _axis_to_halve(array: WebGpuArray, axes: Axes, limit: int, most_rows: int) -> int | None:
    too_many = len(leading_axes(array)) > MAX_RANK or row_count(array) > most_rows
    if not too_many and window(array)[1] <= limit:
        return None
    free = [axis for axis, name in enumerate(axes) if name is not None and array.shape[axis] > 1]
    if not free:
        raise DeviceError(
            f"A row of {array.shape[-1]:,} elements exceeds the {limit:,} bytes that {array.device} can "
            f"bind at once. Use shorter rows or another device."
        )
    return free[0] if too_many else max(free, key=lambda i: (array.shape[i] - 1) * abs(array.strides[i]))


def copy(shaders: Shaders, source: WebGpuArray, out: WebGpuArray) -> Iterator[Dispatch]:
    """out = source, for views of different buffers."""
    axes = range(source.ndim)
    for x, y, _ in split(shaders.gpu.binding_limit, (source, axes), (out, axes)):
        groups = -(-row_count(x) * -(-x.shape[-1] // 4) // COPY_THREADS)
        yield shaders.dispatch(
            "copy", groups, {"x": x}, {"out": y}, {"rows": row_count(x)}, threads=COPY_THREADS
        )


def readable(
    shaders: Shaders, array: Any, out: WebGpuArray | None, whole_rows: bool = False
) -> Generator[Dispatch, None, Any]:
    """`array`, or a copy if it lies in `out`'s buffer: WebGPU cannot bind one buffer both ways at once.

    With `whole_rows`, also a copy if its rows are spread too far to be bound.
    """
    if array is None:
        return None
    if not (whole_rows and _sprawls(shaders, array)) and (out is None or array.buffer is not out.buffer):
        return array
    compact = array.backend.empty(array.shape, array.dtype)
    yield from copy(shaders, array, compact)
    return compact


def by_rows(
    shaders: Shaders,
    kernel: Callable[[WebGpuArray, WebGpuArray], Iterator[Dispatch]],
    x: WebGpuArray,
    out: WebGpuArray,
    most_rows: int = 1 << 30,
) -> Iterator[Dispatch]:
    """Run a kernel that needs whole rows on pieces of `x` and `out`, which may be the same object."""
    result = out.backend.empty(out.shape, out.dtype) if _sprawls(shaders, out) else out
    if x is not result:
        x = yield from readable(shaders, x, result, whole_rows=True)
    axes = [*range(x.ndim - 1), None]
    for rows, part, _ in split(shaders.gpu.binding_limit, (x, axes), (result, axes), most_rows=most_rows):
        yield from kernel(part if x is result else rows, part)
    if result is not out:
        yield from copy(shaders, result, out)


def _sprawls(shaders: Shaders, array: WebGpuArray) -> bool:
    reach = (array.shape[-1] - 1) * abs(array.strides[-1])
    return abs(array.strides[-1]) > array.dtype.itemsize and reach > shaders.gpu.binding_limit // 2
