"""The CPU back end: Numba kernels on a small thread pool.

simd/      a vector type, and all that differs between instruction sets
kernels/   the kernels, written once over that type
pool.py    threads; job.py describes work for them, and packed.py, dense.py and others turn ops into it
"""

from tritwise.backends.base import Backend
from tritwise.errors import DeviceError


def connect(which: str) -> Backend:
    if which not in ("", "0"):
        raise DeviceError(f'There is no device "cpu:{which}". Use "cpu".')
    from tritwise.backends.cpu.backend import CpuBackend

    return CpuBackend()


def hardware() -> list[str]:
    return ["cpu"]
