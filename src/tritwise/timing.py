"""Timing for noisy machines: rivals take turns, and only medians count."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median, quantiles

import numpy as np

from tritwise.coded import CodedMatrix

UNCACHED_BYTES = 300 << 20  # several times the last cache of any device that we time
BLAS_PAUSE = 0.15  # OpenBLAS's threads spin for a tenth of a second after their work


@dataclass(frozen=True)
class Timing:
    seconds: float  # the median
    spread: float  # the interquartile range over the median


def alternate(
    rivals: Mapping[str, Callable[[], object]], rounds: int = 7, pause: float | Callable[[], object] = 0.0
) -> dict[str, Timing]:
    """Warm each call up, then time them in turn. Each must wait for its own work.

    `pause` comes before each: seconds in which another library's threads stop spinning, or a call.
    """
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(1 + max(2, rounds)):
        for name, run in rivals.items():
            pause() if callable(pause) else time.sleep(pause)
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: _summary(times[1:]) for name, times in seconds.items()}


def _summary(times: list[float]) -> Timing:
    low, _, high = quantiles(times, method="inclusive")
    return Timing(median(times), (high - low) / median(times))


def copies_of(nbytes: int) -> int:
    """How many copies of a matrix to cycle through, so that none is still cached when its turn comes."""
    return max(2, -(-UNCACHED_BYTES // nbytes))


def random_weights(n: int, k: int, bits: int, group_size: int = 128) -> CodedMatrix:
    """A ternary (2 bits) or 1-bit matrix. Neighbouring groups share a scale, so TQ2_0 can hold it too."""
    rng = np.random.default_rng(0)
    codes: np.ndarray = np.frombuffer(rng.bytes(n * k * bits // 8), np.uint8).reshape(n, -1)
    if bits == 2:
        codes = codes & ~((codes & codes >> 1 & 0x55) << 1)  # code 3 becomes 1
    groups = k // group_size
    scales = (rng.uniform(0.5, 1.5, (n, -(-groups // 2))) / k**0.5).astype(np.float16)
    return CodedMatrix(codes, scales.repeat(2, axis=1)[:, :groups], k, bits, 1, group_size)
