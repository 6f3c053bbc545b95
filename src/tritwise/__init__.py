"""Ternary, 1-bit and bf16 LLM kernels, and a runtime for BitNet and Bonsai models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tritwise.errors import (
    ArgumentError,
    DeviceError,
    DTypeError,
    FormatError,
    ModelError,
    ShapeError,
    TritwiseError,
)

if TYPE_CHECKING:
    from tritwise.backends import devices
    from tritwise.dispatch import layer_norm, linear, matmul, rms_norm
    from tritwise.export import convert
    from tritwise.machine import get_threads, set_threads
    from tritwise.matrix import PackedMatrix, quantize
    from tritwise.ops import to_device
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

# Imported on first use: the kernels need no runtime, and a command takes charge of Ctrl-C before NumPy loads.
_HOMES = {
    "backends": ("devices",),
    "dispatch": ("layer_norm", "linear", "matmul", "rms_norm"),
    "export": ("convert",),
    "machine": ("get_threads", "set_threads"),
    "matrix": ("PackedMatrix", "quantize"),
    "ops": ("to_device",),
    "runtime": ("Model", "load"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return globals().setdefault(name, getattr(import_module(f"tritwise.{home}"), name))
    raise AttributeError(f"module 'tritwise' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
