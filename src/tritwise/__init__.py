"""Ternary, 1-bit and bf16 LLM kernels, and a runtime for BitNet and Bonsai models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tritwise.backends import devices
from tritwise.dispatch import layer_norm, linear, matmul, rms_norm
from tritwise.errors import (
    ArgumentError,
    DeviceError,
    DTypeError,
    FormatError,
    ModelError,
    ShapeError,
    TritwiseError,
)
from tritwise.machine import get_threads, set_threads
from tritwise.matrix import PackedMatrix, quantize
from tritwise.ops import to_device

if TYPE_CHECKING:
    from tritwise.export import convert
    from tritwise.runtime import Model, load

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "DTypeError",
    "DeviceError",
    "FormatError",
    "Model",
    "ModelError",
    "PackedMatrix",
    "ShapeError",
    "TritwiseError",
    "convert",
    "devices",
    "get_threads",
    "layer_norm",
    "linear",
    "load",
    "matmul",
    "quantize",
    "rms_norm",
    "set_threads",
    "to_device",
]


def __getattr__(name: str) -> Any:
    if name in ("Model", "load"):  # those who only use the kernels need not import the runtime
        return getattr(import_module("tritwise.runtime"), name)
    if name == "convert":
        return import_module("tritwise.export").convert
    raise AttributeError(f"module 'tritwise' has no attribute {name!r}")
