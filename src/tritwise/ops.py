"""The public kernels: check the arguments, then hand them to the device that they are on.

Operands are NumPy arrays, PyTorch tensors or arrays from `to_device`, in float32, float16 or bfloat16,
with any strides. The result is of the first operand's kind and type; sums are float32 or exact.
"""

from math import inf
from numbers import Real
from typing import Any, get_args

import numpy as np

from tritwise import arrays, replay
from tritwise.arrays import FLOATS, beside, locate
from tritwise.backends import get_backend
from tritwise.backends.base import Array, Backend
from tritwise.errors import ArgumentError, DTypeError, ShapeError
from tritwise.matrix import PackedMatrix
from tritwise.plan import Rule

RULES = get_args(Rule)


def linear(x: Any, w: Any, bias: Any = None, activations: Rule = "float", out: Any = None) -> Any:
    """x @ w.T + bias, for x [..., K] and a PackedMatrix or dense w [N, K].

    A dense w may also be [Bw, N, K] with x [Bx, M, K], where Bw divides Bx: input batch i then uses
    weight batch i // (Bx // Bw).

    `activations` says how x may be rounded for packed weights: "float" (not noticeably), "int8" (as
    finely as with a scale per 32 values, or better) or "int8_per_token" (exactly as BitNet was trained).
    """
    if activations not in RULES:
        raise ArgumentError(f"activations is {activations!r}, but must be one of {', '.join(RULES)}.")
    y, key = replay.attempt(activations, x, w, bias, out)
    if y is not None:
        return y
    backend, rows = locate(x, "x")
    if packed := isinstance(w, PackedMatrix):
        if w.backend is not backend:
            raise arrays.mixed_devices(backend, w.backend, "w")
        weights, reads = w.packed, {"x": rows}
    else:
        weights = beside(backend, w, "w")
        reads = {"x": rows, "w": weights}
        _check_dense(rows.shape, weights.shape, activations)
    x_shape, w_shape = rows.shape, w.shape
    if not x_shape or x_shape[-1] != w_shape[-1]:
        raise ShapeError(f"x is {_shown(x_shape)}, but w is {_shown(w_shape)}: both must end in the same K.")
    shift = None
    if bias is not None:
        shift = reads["bias"] = _vector(backend, bias, "bias", w_shape[-2])

    shape = (*x_shape[:-1], w_shape[-2])
    y = backend.empty(shape, rows.dtype) if out is None else _output(backend, out, shape, rows, reads)
    again = None
    if 0 in shape:
        pass
    elif packed:
        again = backend.packed_linear(rows, weights, shift, activations, y)
    elif x_shape[-1]:
        again = backend.dense_linear(rows, weights, shift, y)
    else:  # an empty sum is 0
        backend.dense_linear(_zeros(backend, *x_shape[:-1], 1), _zeros(backend, *w_shape[:-1], 1), shift, y)
    return replay.remember(key, again, x, w, bias, out, y)


def matmul(a: Any, b: Any, out: Any = None, accumulate: bool = False) -> Any:
    """a [M, K] @ b [K, N] in float32, added to `out` if `accumulate`. Transpose with `.T`."""
    c, key = replay.attempt("accumulate" if accumulate else "matmul", a, b, None, out)
    if c is not None:
        return c
    backend, left = locate(a, "a")
    right = beside(backend, b, "b")
    if FLOATS[left.dtype] != "float32" or FLOATS[right.dtype] != "float32":
        raise DTypeError(f"matmul takes float32, not {left.dtype} and {right.dtype}. `linear` takes 16 bits.")
    if len(left.shape) != 2 or len(right.shape) != 2 or left.shape[1] != right.shape[0]:
        raise ShapeError(f"a is {_shown(left.shape)} and b {_shown(right.shape)}, not [M, K] and [K, N].")
    shape = left.shape[0], right.shape[1]
    if out is not None:
        c = _output(backend, out, shape, left, {"a": left, "b": right})
    elif accumulate:
        raise ArgumentError("accumulate=True adds to `out`, so it needs one.")
    else:
        c = backend.empty(shape, left.dtype)
    again = None
    if 0 in shape:
        pass
    elif left.shape[1]:
        again = backend.matmul(left, right, c, bool(accumulate))
    else:  # an empty sum is 0
        backend.matmul(_zeros(backend, shape[0], 1), _zeros(backend, 1, shape[1]), c, bool(accumulate))
    return replay.remember(key, again, a, b, None, out, c)


def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, out: Any = None) -> Any:
    """(x - mean) / sqrt(variance + eps) * weight + bias along the last axis. `out` may be `x`."""
    return _norm(x, weight, bias, eps, out, True)


def rms_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, out: Any = None) -> Any:
    """x / sqrt(mean(x * x) + eps) * weight + bias along the last axis. `out` may be `x`."""
    return _norm(x, weight, bias, eps, out, False)


def to_device(x: Any, device: Any) -> Any:
    """`x` on `device`: a NumPy array on "cpu", a tensor on "cuda", or an array for `np.asarray`.

    A tensor stays a tensor wherever PyTorch has the device. What is already there is not copied.
    """
    target = get_backend(device)
    if isinstance(x, PackedMatrix):
        return x.to(target.name)
    if arrays.is_tensor(x) and target.name.startswith(("cpu", "cuda")):
        return x.to("cuda:0" if target.name == "cuda" else target.name)
    source, array = locate(arrays.to_host(x) if arrays.is_tensor(x) else x, "x")
    return x if source is target else target.upload(source.download(array))


def _norm(x: Any, weight: Any, bias: Any, eps: float, out: Any, center: bool) -> Any:
    y, key = replay.attempt((eps, center), x, weight, bias, out) if type(eps) is float else (None, None)
    if y is not None:
        return y
    backend, rows = locate(x, "x")
    shape = rows.shape
    if not shape:
        raise ShapeError("x is a scalar, but needs an axis to normalise.")
    if not ((type(eps) is float or isinstance(eps, Real)) and 0 <= eps < inf):
        raise ArgumentError(f"eps is {eps!r}, but must be a finite number, 0 or more.")
    given = {"weight": weight, "bias": bias}.items()
    reads = {name: _vector(backend, vector, name, shape[-1]) for name, vector in given if vector is not None}
    y = backend.empty(shape, rows.dtype) if out is None else _output(backend, out, shape, rows, reads)
    if out is not None and out is not x and arrays.overlaps(y, rows) and not arrays.same_view(y, rows):
        raise ArgumentError("out overlaps x in part. Pass x itself to work in place, or separate memory.")
    gain, shift = reads.get("weight"), reads.get("bias")
    again = None if 0 in shape else backend.norm(rows, gain, shift, float(eps), center, y)
    return replay.remember(key, again, x, weight, bias, out, y)


def _check_dense(x_shape: tuple[int, ...], w_shape: tuple[int, ...], activations: Rule) -> None:
    if activations == "int8_per_token":
        raise ArgumentError('activations="int8_per_token" needs packed weights. See tritwise.quantize.')
    if len(w_shape) == 3:
        if len(x_shape) != 3 or (x_shape[0] % w_shape[0] if w_shape[0] else x_shape[0]):
            raise ShapeError(
                f"w is {_shown(w_shape)}, so x must be [Bx, M, K] with Bx a multiple of {w_shape[0]}, "
                f"not {_shown(x_shape)}."
            )
    elif len(w_shape) != 2:
        raise ShapeError(f"w is {_shown(w_shape)}, but must be [N, K] or [Bw, N, K].")


def _vector(backend: Backend, value: Any, name: str, length: int) -> Array:
    vector = beside(backend, value, name)
    if vector.shape != (length,):
        raise ShapeError(f"{name} is {_shown(vector.shape)}, but must be [{length}].")
    return vector


def _output(
    backend: Backend, out: Any, shape: tuple[int, ...], like: Array, reads: dict[str, Array]
) -> Array:
    y = beside(backend, out, "out")
    if y.shape != shape:
        raise ShapeError(f"out is {_shown(y.shape)}, but the result is {_shown(shape)}.")
    if y.dtype != like.dtype:
        raise DTypeError(f"out is {y.dtype}, but the result is {like.dtype}, like the first operand.")
    arrays.check_writable(y)
    for name, operand in reads.items():
        if arrays.overlaps(y, operand):
            raise ArgumentError(f"out overlaps {name}, which would be overwritten while it is still needed.")
    return y


def _zeros(backend: Backend, *shape: int) -> Array:
    return backend.upload(np.zeros(shape, np.float32))


def _shown(shape: tuple[int, ...]) -> str:
    return str(list(shape))
