"""Lets a call skip checks that an earlier call with the same shapes, strides and types passed.

For a few rows, checking the arguments and viewing tensors as arrays takes longer than the kernel does.
"""

import sys
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.lib.array_utils import byte_bounds

from tritwise import arrays
from tritwise.backends.base import Replay
from tritwise.backends.cpu.memory import address_of
from tritwise.machine import get_threads
from tritwise.matrix import PackedMatrix

CAPACITY = 4096
HUGE_BYTES = 4 << 20  # from here NumPy asks for huge pages, which are far quicker to touch than PyTorch's
ABSENT = (), 0

# With a call goes what allocates its result, or else for x, w and bias the distances from that operand to
# `out` at which the two could share a byte.
_known: dict[Hashable, tuple[Replay, Any]] = {}
_tensor_types: set[type] = set()


def _form(value: Any) -> tuple[Hashable, int]:
    """All that the checks look at, and the address. A form of None is never remembered."""
    kind = type(value)
    if kind is ndarray:
        return (value.shape, value.strides, value.dtype), address_of(value)
    if kind is PackedMatrix:
        return value.packed.form
    if (kind in _tensor_types or _is_plain_tensor(kind)) and not value.is_neg():
        try:
            if (at := value.data_ptr()) and not (
                value.requires_grad and sys.modules["torch"].is_grad_enabled()
            ):
                if value.is_cpu:
                    return (value.shape, value.stride(), value.dtype), at
                return (value.shape, value.stride(), value.dtype, value.device, at % 16), at
        except RuntimeError:  # it has no strides or no storage
            pass
    return None, 0


def _is_plain_tensor(kind: type) -> bool:
    if torch := sys.modules.get("torch"):
        _tensor_types.update((torch.Tensor, torch.nn.Parameter))
    return kind in _tensor_types


def attempt(settings: Hashable, x: Any, w: Any, bias: Any, out: Any) -> tuple[Any, Hashable]:
    """The result if a call like this is known; else None, and the key to `remember` it by."""
    x_form, x_at = _form(x)
    if x_form is None:
        return None, None
    w_form, w_at = ABSENT if w is None else _form(w)
    bias_form, bias_at = ABSENT if bias is None else _form(bias)
    out_form, out_at = ABSENT if out is None else _form(out)
    key = settings, x_form, w_form, bias_form, out_form, out is x, get_threads()
    if known := _known.get(key):
        replay, more = known
        if out is None:
            y = more()
            replay(x_at, address_of(y) if type(y) is ndarray else y.data_ptr(), bias_at, w_at)
            return y, key
        clash = out_at - x_at in more[0] or out_at - w_at in more[1] or out_at - bias_at in more[2]
        if not clash and (type(out) is not ndarray or out.flags.writeable):
            replay(x_at, out_at, bias_at, w_at)
            return arrays.result(None, x, out), key
    return None, None if None in key else key


def remember(key: Hashable, replay: Replay | None, x: Any, w: Any, bias: Any, out: Any, y: Any) -> Any:
    """Note how to repeat the call that gave the back end's array `y`, and give the caller's result."""
    result = arrays.result(y, x, out)
    if key is not None and replay is not None:
        if len(_known) >= CAPACITY:
            _known.clear()
        if out is None:
            _known[key] = replay, _allocator(result, y)
        else:
            _known[key] = replay, [_clashes(each, y) for each in (None if out is x else x, w, bias)]
    return result


def _allocator(result: Any, y: Any) -> Callable[[], Any]:
    if type(y) is not ndarray:
        return partial(sys.modules["torch"].empty, y.shape, dtype=y.dtype, device=y.device)
    empty = partial(np.empty, y.shape, y.dtype)
    if type(result) is ndarray:
        return empty
    if y.nbytes >= HUGE_BYTES:
        return lambda: arrays.as_tensor(empty())
    torch = sys.modules["torch"]
    try:  # what PyTorch's compiler allocates with takes half the time, but is not public
        return partial(torch._C._dynamo.guards._empty_strided_cpu, y.shape, result.stride(), result.dtype)
    except AttributeError:
        return partial(torch.empty, *y.shape, dtype=result.dtype, device=result.device)


def _clashes(operand: Any, y: Any) -> range:
    if operand is None or type(operand) is PackedMatrix:
        return range(0)
    views = [arrays.footprint(arrays.locate(each, "an operand")[1])[1] for each in (operand, y)]
    (low, high), (y_low, y_high) = (
        [bound - address_of(view) for bound in byte_bounds(view)] for view in views
    )
    return range(low - y_high + 1, high - y_low)
