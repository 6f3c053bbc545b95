"""The seam between tritwise and a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tritwise.coded import CodedMatrix, Coding
from tritwise.errors import DeviceError
from tritwise.plan import Extension, Plan, Rule
from tritwise.step import Result, Step

Array = Any  # a back end's own array: NumPy's on the CPU, a tensor on CUDA, else a DeviceArray

# Runs a kernel again on (x, out, bias, weights) at these addresses, on as many threads.
Replay = Callable[[int, int, int, int], None]

# int8_per_token sums a whole row in int32, and a term is at most 128 * 3 for codes of 1 or 2 bits.
# Wider codes are summed in shorter runs.
MAX_COLUMNS = 1 << 22


@dataclass(eq=False)
class Packed:
    """A quantised matrix in a back end's private layout; each back end adds its buffers."""

    coding: Coding
    nbytes: int

    @property
    def form(self) -> tuple[Hashable, int]:
        """For a `Replay`: what matrices must share to use the same one, and this one's address."""
        return None, 0


class DeviceArray(ABC):
    """An array on a device that has no array library. Like NumPy's, but it only makes views."""

    backend: "Backend"
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: np.dtype

    @abstractmethod
    def span(self) -> tuple[object, int]:
        """The allocation that this is a view of, and the byte offset of the first element in it."""


class Program(ABC):
    """A compiled plan, with its weights, buffers and cache. One thread uses it at a time."""

    queues = False  # whether `submit` returns early, so that a second step in flight saves time

    @abstractmethod
    def reserve(self, pages: int) -> None:
        """Make pages 0 to `pages` - 1 usable, keeping what they hold, or raise DeviceError and keep it."""

    def reserve_states(self, states: int) -> None:
        """As `reserve`, for recurrent states. It is called only if the plan has a `DeltaNet`."""
        raise NotImplementedError

    @abstractmethod
    def submit(self, step: Step) -> Callable[[], Result]:
        """Start a step, and return the call that waits for it.

        Steps run in order. At most two are in flight, and the older one's result may be dropped.
        """


class Backend(ABC):
    """One device. `ops.py` has checked the arguments of the kernels, and no dimension is 0.

    Arrays are float32, float16 or bfloat16, each operand on its own, with any strides. `out` has the
    type of `x`. A kernel on arrays or tensors may return a `Replay` of itself.
    """

    name: str  # what users pass as `device`
    extensions: frozenset[Extension] = frozenset()  # the optional ops that `compile` implements

    def require(self, plan: Plan) -> None:
        """Refuse a plan that has ops which this back end would get wrong. `compile` starts with this."""
        if lacking := sorted(plan.extensions - self.extensions):
            raise DeviceError(
                f"This model needs {', '.join(lacking)}, which tritwise does not implement on {self.name}. "
                'Use device "cpu" or "auto".'
            )

    @abstractmethod
    def describe(self) -> str:
        """The hardware and the code path in use, in one line."""

    @abstractmethod
    def free_memory(self) -> int:
        """Bytes that can still be allocated."""

    @abstractmethod
    def upload(self, array: np.ndarray) -> Array: ...

    @abstractmethod
    def download(self, array: Array) -> np.ndarray: ...

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """A new array; `dtype` is the attribute of one of this back end's arrays."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for the kernels that have been started."""

    @abstractmethod
    def pack(self, matrix: CodedMatrix) -> Packed:
        """Copy a matrix to the device."""

    @abstractmethod
    def unpack(self, packed: Any) -> CodedMatrix:
        """The exact inverse of `pack`."""

    @abstractmethod
    def packed_linear(self, x: Array, w: Any, bias: Array | None, rule: Rule, out: Array) -> Replay | None:
        """out[..., N] = x[..., K] @ w.T + bias[N], for `w` from `pack` and K up to MAX_COLUMNS."""

    @abstractmethod
    def dense_linear(self, x: Array, w: Array, bias: Array | None, out: Array) -> Replay | None:
        """out[..., N] = x[..., K] @ w[N, K].T + bias[N]; or x[Bx, M, K] on w[Bw, N, K].

        Input batch i uses weight batch i // (Bx // Bw). With up to four rows (to a batch), each
        gets the very bits that it would get alone.
        """

    @abstractmethod
    def matmul(self, a: Array, b: Array, out: Array, accumulate: bool) -> Replay | None:
        """out[M, N] = a[M, K] @ b[K, N], or += when `accumulate`. All are float32."""

    @abstractmethod
    def norm(
        self, x: Array, weight: Array | None, bias: Array | None, eps: float, center: bool, out: Array
    ) -> Replay | None:
        """Layer norm (`center`) or RMS norm of the last axis. `out` is `x` or does not overlap it."""

    @abstractmethod
    def compile(self, plan: Plan) -> Program:
        """Read the plan's weights and make it ready to replay."""
