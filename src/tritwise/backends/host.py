"""What back ends whose arrays are NumPy's have in common."""

from typing import Any

import numpy as np

from tritwise.backends.base import Backend
from tritwise.machine import available_memory


class HostBackend(Backend):
    def free_memory(self) -> int:
        return available_memory()

    def upload(self, array: np.ndarray) -> np.ndarray:
        return array

    def download(self, array: np.ndarray) -> np.ndarray:
        return array

    def empty(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        return np.empty(shape, dtype)

    def synchronize(self) -> None:
        """Host kernels have finished when they return."""
