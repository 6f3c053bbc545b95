"""A strided view of a GPU buffer."""

from dataclasses import dataclass, replace
from math import prod
from operator import index
from typing import Any

import numpy as np

from tritwise.backends.base import Backend, DeviceArray
from tritwise.backends.strides import collapse
from tritwise.errors import ArgumentError, DTypeError, ShapeError


def contiguous_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(eq=False, repr=False)
class WebGpuArray(DeviceArray):
    """Slicing, `.T`, `transpose` and `reshape` work as in NumPy; `np.asarray` copies to the host."""

    backend: Backend
    buffer: Any
    offset: int  # in bytes, like the strides
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype

    def span(self) -> tuple[object, int]:
        return self.buffer, self.offset

    def extent(self) -> tuple[int, int]:
        """The first byte of the buffer that the view covers, and the one after its last."""
        reaches = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        below, above = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
        return self.offset + below, self.offset + above + self.dtype.itemsize

    @property
    def device(self) -> str:
        return self.backend.name

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def T(self) -> "WebGpuArray":
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def transpose(self, *axes: Any) -> "WebGpuArray":
        if not axes:
            return self.T
        order = [axis + self.ndim * (axis < 0) for axis in _integers(axes)]
        if sorted(order) != list(range(self.ndim)):
            raise ShapeError(f"{_integers(axes)} is not an order of this array's {self.ndim} axes.")
        shape, strides = (tuple(each[axis] for axis in order) for each in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def reshape(self, *lengths: Any) -> "WebGpuArray":
        """A view where the strides allow one, and otherwise a copy."""
        shape = asked = _integers(lengths)
        known = prod(length for length in asked if length != -1)
        if asked.count(-1) == 1 and known:
            shape = tuple(self.size // known if length == -1 else length for length in asked)
        if prod(shape) != self.size or min(shape, default=0) < 0:
            raise ShapeError(f"An array of shape {self.shape} cannot take the shape {asked}.")
        if not self.size:
            return replace(self, shape=shape, strides=contiguous_strides(shape, self.dtype.itemsize))
        runs, strides = collapse(self.shape, self.strides), []
        left, stride = runs.pop()
        for length in reversed(shape):
            if left == 1 and runs:
                left, stride = runs.pop()
            if left % length:
                return self.backend.upload(np.asarray(self).reshape(shape))
            strides.append(stride)
            left, stride = left // length, stride * length
        return replace(self, shape=shape, strides=tuple(reversed(strides)))

    def __getitem__(self, key: Any) -> "WebGpuArray":
        keys = list(key) if isinstance(key, tuple) else [key]
        ellipses = [at for at, each in enumerate(keys) if each is ...]
        spare = self.ndim - sum(each is not None and each is not ... for each in keys)
        if spare < 0 or len(ellipses) > 1:
            raise IndexError(f"{key!r} does not index an array of shape {self.shape}.")
        at = ellipses[0] if ellipses else len(keys)
        keys[at : at + 1] = [slice(None)] * spare

        offset, axes, own = self.offset, [], zip(self.shape, self.strides, strict=True)
        for each in keys:
            if each is None:
                axes.append((1, 0))
                continue
            length, stride = next(own)
            if isinstance(each, slice):
                chosen = range(length)[each]
                axes.append((len(chosen), stride * chosen.step))
                offset += stride * chosen.start * bool(chosen)
            elif isinstance(each, int | np.integer) and not isinstance(each, bool):
                offset += stride * range(length)[each]
            else:
                raise DTypeError(
                    f"A device array takes integers, slices, ... and None as indices, not "
                    f"{type(each).__name__}. Index np.asarray(x) instead."
                )
        return replace(
            self, offset=offset, shape=tuple(a[0] for a in axes), strides=tuple(a[1] for a in axes)
        )

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("An array with no axes has no length.")
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ArgumentError(f"This array is on {self.device}, so NumPy can only have a copy of it.")
        return np.asarray(self.backend.download(self), dtype)

    def __repr__(self) -> str:
        return f"WebGpuArray(shape={self.shape}, dtype={self.dtype}, device={self.device!r})"


def _integers(arguments: tuple[Any, ...]) -> tuple[int, ...]:
    """Both f(2, 3) and f((2, 3)) mean (2, 3)."""
    listed = len(arguments) == 1 and isinstance(arguments[0], tuple | list)
    return tuple(map(index, arguments[0] if listed else arguments))
