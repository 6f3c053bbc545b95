"""NVIDIA GPUs, through Triton kernels on PyTorch tensors. Neither is imported until a driver answers."""

import ctypes
import os
import shutil
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from tritwise.backends.base import Backend
from tritwise.errors import DeviceError

MIN_CAPABILITY = (8, 0)  # bf16 tensor cores and asynchronous copies


def hardware() -> list[str]:
    """The GPUs that `connect` would accept."""
    if _missing():
        return []
    import torch

    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return [device_name(index) for index, found in enumerate(capabilities) if found >= MIN_CAPABILITY]


def connect(which: str) -> Backend:
    if which and not (which.isascii() and which.isdigit()):
        raise DeviceError(f"Unknown device 'cuda:{which}'. GPUs are numbered: cuda, cuda:1 and so on.")
    if reason := _missing():
        raise DeviceError(f"Cannot use CUDA: {reason}")
    import torch

    index, count = int(which or 0), torch.cuda.device_count()
    if index >= count:
        raise DeviceError(f"There is no cuda:{index}: this process sees {count} GPU(s), numbered from 0.")
    if (found := torch.cuda.get_device_capability(index)) < MIN_CAPABILITY:
        raise DeviceError(
            f"{torch.cuda.get_device_name(index)} has compute capability {found[0]}.{found[1]}, but the "
            f"CUDA kernels need 8.0 (Ampere) or later. Use the device webgpu for this card."
        )
    from tritwise.backends.cuda.backend import CudaBackend
    from tritwise.backends.cuda.gpu import Gpu

    return CudaBackend(device_name(index), Gpu.open(index))


def device_name(index: int) -> str:
    return f"cuda:{index}" if index else "cuda"


def _missing() -> str | None:
    """What keeps this process from running Triton kernels, and the way out."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return "no NVIDIA driver was found. Install one, or use the device cpu or webgpu."
    if not (find_spec("torch") and find_spec("triton")):
        return "it needs PyTorch and Triton. Install tritwise[cuda], and on Windows triton-windows too."
    if reason := _missing_build_tools():
        return reason
    import torch

    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} was built without CUDA. Install a build that has it."
    if not torch.cuda.is_available():
        return "PyTorch sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
    return None


def _missing_build_tools() -> str | None:
    """Triton builds its launcher from C. Its Windows port brings its own compiler."""
    if sys.platform == "win32":
        return None
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return (
            f"Triton needs a C compiler, and {' or '.join(compilers)} was not found. "
            f"Install one (apt install gcc), or name one in the variable CC."
        )
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # as Triton looks
    if not Path(sysconfig.get_path("include", scheme), "Python.h").exists():
        return "Triton needs Python's C headers, and Python.h was not found (apt install python3-dev)."
    return None
