"""Lets a CPU call skip checks that an earlier call with the same shapes, strides and types passed.

For a few rows, checking the arguments and viewing tensors as arrays takes longer than the kernel does.
"""

import sys
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from tritwise.backends.base import Replay
from tritwise.backends.cpu.memory import address_of
from tritwise.matrix import PackedMatrix

CAPACITY = 4096

_known: dict[Hashable, tuple[Replay, Callable[[], Any]]] = {}


def _form(value: Any) -> tuple[Hashable, int]:
    """All that the checks look at, and the address. A form of None is never remembered."""
    kind = type(value)
    if kind is np.ndarray:
        return (value.shape, value.strides, value.dtype), address_of(value)
    if kind is PackedMatrix:
        return value.packed.form
    torch = sys.modules.get("torch")
    if torch and kind in (torch.Tensor, torch.nn.Parameter) and value.is_cpu and not value.is_neg():
        try:
            if (at := value.data_ptr()) and not (value.requires_grad and torch.is_grad_enabled()):
                return (value.shape, value.stride(), value.dtype), at
        except RuntimeError:  # it has no strides or no storage
            pass
    return None, 0


def attempt(settings: Hashable, x: Any, w: Any, bias: Any) -> tuple[Any, Hashable]:
    """The result if a call like this is known; else None, and the key to `remember` it by."""
    x_form, x_at = _form(x)
    w_form, w_at = ((), 0) if w is None else _form(w)
    bias_form, bias_at = ((), 0) if bias is None else _form(bias)
    key = settings, x_form, w_form, bias_form
    if known := _known.get(key):
        y = known[1]()
        if known[0](x_at, address_of(y) if type(y) is np.ndarray else y.data_ptr(), bias_at, w_at):
            return y, key
    return None, None if None in key else key


def remember(key: Hashable, replay: Replay | None, y: Any) -> Any:
    """Note how to repeat the call that gave `y`, and pass `y` on."""
    if key is not None and replay is not None:
        if len(_known) >= CAPACITY:
            _known.clear()
        if type(y) is np.ndarray:
            _known[key] = replay, partial(np.empty, y.shape, y.dtype)
        else:
            _known[key] = (
                replay,
                partial(sys.modules["torch"].empty, *y.shape, dtype=y.dtype, device=y.device),
            )
    return y
