"""Users' arrays as the back ends want them: which device, which element type, which memory."""

import sys
from types import SimpleNamespace
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from tritwise.backends import get_backend
from tritwise.backends.base import Array, Backend, DeviceArray
from tritwise.errors import ArgumentError, DeviceError, DTypeError

FLOATS: dict[Any, str] = {np.dtype(kind): np.dtype(kind).name for kind in (np.float32, np.float16, bfloat16)}
OVERLAP_EFFORT = 100_000  # bounds NumPy's exact search; past it, arrays count as overlapping


def is_tensor(value: Any) -> bool:
    """Whoever has a tensor has imported PyTorch, so we never need to."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def locate(value: Any, name: str) -> tuple[Backend, Array]:
    """The device of a kernel's operand, and the operand as that back end's array. Never a copy."""
    array: Array
    if type(value) is np.ndarray:
        backend, array = get_backend("cpu"), value
    elif is_tensor(value):
        backend, array = _locate_tensor(value, name)
    elif isinstance(value, DeviceArray):
        backend, array = value.backend, value
    elif isinstance(value, np.ndarray) and not isinstance(value, np.ma.MaskedArray):
        backend, array = get_backend("cpu"), np.asarray(value)
    else:
        raise DTypeError(f"{name} must be a NumPy array or a PyTorch tensor, not {type(value).__name__}.")
    if array.dtype not in FLOATS:
        _admit(array.dtype, name)
    return backend, array


def beside(backend: Backend, value: Any, name: str) -> Array:
    """Like `locate`, for an operand that must be on the device of the first."""
    other, array = locate(value, name)
    if other is not backend:
        raise mixed_devices(backend, other, name)
    return array


def mixed_devices(first: Backend, other: Backend, name: str) -> DeviceError:
    return DeviceError(
        f"{name} is on {other.name}, but the first operand is on {first.name}. "
        f"Move one of them with tritwise.to_device."
    )


def _admit(dtype: Any, name: str) -> None:
    """Learn PyTorch's names for the three types; refuse any other type."""
    short = str(dtype).removeprefix("torch.")
    if isinstance(dtype, np.dtype) or short not in FLOATS.values():
        raise DTypeError(f"{name} is {dtype}, but must be float32, float16 or bfloat16. Convert it first.")
    FLOATS[dtype] = short


def _locate_tensor(tensor: Any, name: str) -> tuple[Backend, Array]:
    torch, dtype = sys.modules["torch"], tensor.dtype
    if dtype not in FLOATS:
        _admit(dtype, name)
    if tensor.requires_grad:
        if torch.is_grad_enabled():
            raise ArgumentError(
                f"{name} requires a gradient, which this call would drop. "
                f"Call it under torch.no_grad(), or pass {name}.detach()."
            )
        tensor = tensor.detach()
    if tensor.layout is torch.strided and not tensor.data_ptr() and tensor.numel():
        raise DTypeError(f"{name} has no memory behind it: it is a meta tensor, or its storage was freed.")
    if tensor.is_cpu:
        try:
            return get_backend("cpu"), _numpy_view(tensor) if dtype is torch.bfloat16 else tensor.numpy()
        except (TypeError, RuntimeError) as error:
            raise DTypeError(f"{name} is not a plain strided tensor: {error}") from None
    if not tensor.is_cuda:
        raise DeviceError(f"{name} is on {tensor.device}; tensors must be on the CPU or on a CUDA device.")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
        raise DTypeError(f"{name} is not a plain strided tensor.")
    return get_backend(tensor.device), tensor


def _numpy_view(tensor: Any) -> np.ndarray:
    torch = sys.modules["torch"]
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(bfloat16)
    return tensor.numpy()


def result(array: Array, model: Any, out: Any) -> Any:
    """What a kernel returns: `out` if there was one, else `array` as the kind of thing that `model` is."""
    if out is not None:
        if is_tensor(out):  # so that autograd notices if it had saved the old contents
            sys.modules["torch"].autograd.graph.increment_version(out)
        return out
    if type(model) is np.ndarray or type(array) is not np.ndarray or not is_tensor(model):
        return array
    return as_tensor(array)


def as_tensor(array: np.ndarray) -> Any:
    torch = sys.modules["torch"]
    if array.dtype == bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_host(value: Any) -> Any:
    """Any array or tensor as a NumPy array, shared if it is in host memory. Other values pass."""
    if is_tensor(value):
        return _numpy_view(value.detach().cpu())
    return value.backend.download(value) if isinstance(value, DeviceArray) else value


def check_writable(out: Array) -> None:
    if type(out) is np.ndarray:
        flags = out.flags
        if not flags.writeable:
            raise ArgumentError("out is read-only.")
        if flags.c_contiguous:
            return
    elif is_tensor(out) and out.is_contiguous():
        return
    view = footprint(out)[1]
    reach = view.itemsize
    for stride, length in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if length > 1 and stride < reach and view.size:
            raise ArgumentError(f"out has elements that share memory (strides {view.strides}).")
        reach += stride * (length - 1)


def overlaps(a: Array, b: Array) -> bool:
    """Whether two arrays on one device have a byte in common."""
    if type(a) is not np.ndarray:
        (a_home, a), (b_home, b) = footprint(a), footprint(b)
        if a_home is not b_home:
            return False
    elif a.base is None and b.base is None:  # each owns its memory
        return a is b
    try:
        return np.shares_memory(a, b, OVERLAP_EFFORT)
    except np.exceptions.TooHardError:
        return True


def same_view(a: Array, b: Array) -> bool:
    """Whether two overlapping arrays of one shape and type are the same, element for element."""
    a, b = footprint(a)[1], footprint(b)[1]
    steps = zip(a.shape, a.strides, b.strides, strict=True)
    return a.ctypes.data == b.ctypes.data and all(n == 1 or s == t for n, s, t in steps)


def footprint(array: Array) -> tuple[object, np.ndarray]:
    """An address space, and a NumPy array with the same place in it. Its elements must not be touched."""
    if type(array) is np.ndarray:
        return None, array
    size = array.dtype.itemsize
    if isinstance(array, DeviceArray):
        home, offset = array.span()
        start, strides = offset + size, array.strides  # address 0 would mean no data
    else:
        home, start, strides = None, array.data_ptr() or size, tuple(size * s for s in array.stride())
    layout = {"data": (start, True), "shape": tuple(array.shape), "strides": strides, "typestr": f"V{size}"}
    return home, np.asarray(SimpleNamespace(__array_interface__=layout))
