"""What a conformance case is, and the tools that cases share."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from tritwise.arrays import to_host
from tritwise.ops import to_device

FLOAT_ERROR = 1e-5  # relative L2 error against float64: the promise of activations="float"
ROUNDING = {"float32": 0.0, "float16": 2.0**-11, "bfloat16": 2.0**-8}  # of a result of that type
GUARD = 77.0


class Mismatch(AssertionError):
    """A device does not agree with the reference."""


@dataclass(frozen=True)
class Case:
    kernel: str
    label: str
    check: Callable[[str, np.random.Generator], None]
    common: bool = True  # whether it belongs in a quick check

    def __str__(self) -> str:
        return f"{self.kernel}-{self.label}"

    def run(self, device: str) -> None:
        self.check(device, np.random.default_rng(zlib.crc32(str(self).encode())))


def require(condition: Any, message: str) -> None:
    if not condition:
        raise Mismatch(message)


def require_close(actual: Any, expected: np.ndarray, bound: float = FLOAT_ERROR) -> None:
    """The relative L2 error is at most `bound`, plus the rounding of the result's own type."""
    actual = to_host(actual)
    require(actual.shape == expected.shape, f"shape {actual.shape}, expected {expected.shape}")
    bound += ROUNDING.get(actual.dtype.name, 0.0)
    difference = np.abs(actual.astype(np.float64) - expected)
    error, size = np.linalg.norm(difference), np.linalg.norm(expected)
    if not error <= bound * size:
        worst = tuple(map(int, np.unravel_index(np.argmax(difference), difference.shape)))
        raise Mismatch(
            f"relative error {error / (size or 1):.3g} exceeds {bound:.3g}; "
            f"worst at {worst}: {actual[worst]} for {expected[worst]}"
        )


def strided(array: np.ndarray, device: str, step: int = 1) -> Any:
    """`array` on the device, as an oddly aligned view into NaNs: a stray read spoils the result."""
    padded, inside = _padded(array, np.nan, step)
    return to_device(padded, device)[inside]


@contextmanager
def guarded(array: np.ndarray, device: str, step: int = 1) -> Iterator[Any]:
    """`array` on the device, as a view whose surroundings must come through unchanged."""
    padded, inside = _padded(array, GUARD, step)
    whole = to_device(padded, device)
    yield whole[inside]
    after = to_host(whole).copy()
    after[inside] = GUARD
    require((after == GUARD).all(), "wrote outside of out")


def _padded(array: np.ndarray, fill: float, step: int) -> tuple[np.ndarray, tuple[slice, ...]]:
    lengths = (*array.shape[:-1], array.shape[-1] * step)
    padded = np.full([length + 3 for length in lengths], fill, array.dtype)
    inside = (*(slice(1, 1 + length) for length in lengths[:-1]), slice(1, 1 + lengths[-1], step))
    padded[inside] = array
    return padded, inside


def activations(rng: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    """Like a transformer's: heavy tails, a few loud channels, and rows of different sizes."""
    x = rng.standard_t(4, (rows, columns)) * rng.lognormal(0, 1, (rows, 1))
    x[:, rng.random(columns) < 0.01] *= 20
    return x.astype(np.float32)
