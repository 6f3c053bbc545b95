"""A forward pass as a flat list of logical ops. Models record it once; back ends compile it.

Every value is float32 [rows, width]. The rows are the step's tokens, and after `Select` only those
that need logits. An op is its own result: later ops name it as their input. How activations are laid
out, and which ops are fused, is each back end's own business. `backends/reference` defines each op.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, TypeVar

import numpy as np

from tritwise.coded import HostMatrix

Rule = Literal["float", "int8", "int8_per_token"]  # how activations may be rounded
Gate = Literal["silu", "relu2"]


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix that a back end reads once, so that only one at a time need be in host memory.

    Ops that share a `Weight` (a tied head) share its device memory.
    """

    shape: tuple[int, int]
    read: Callable[[], HostMatrix]


@dataclass(frozen=True, eq=False)
class Norm:
    """x / sqrt(mean(x * x) + eps) * gain."""

    gain: np.ndarray  # float32 [width]
    eps: float


@dataclass(frozen=True, eq=False)
class Rope:
    """Turns the pairs (i, i + len(frequencies)) of a head by float32(position) * frequencies[i].

    The turned dimensions are multiplied by `magnitude`; any others pass unchanged.
    """

    frequencies: np.ndarray  # float32
    magnitude: float = 1.0


@dataclass(frozen=True, eq=False)
class Embed:
    """Each token's row of `table`."""

    table: Weight

    @property
    def width(self) -> int:
        return self.table.shape[1]


@dataclass(frozen=True, eq=False)
class Prepare:
    """Makes `x` ready for `Linear`: normalises it, then rounds it by `rule`.

    Dense weights take the "int8" rule as "float", and are never given "int8_per_token".
    """

    x: "Value"
    norm: Norm | None
    rule: Rule

    @property
    def width(self) -> int:
        return self.x.width


@dataclass(frozen=True, eq=False)
class Linear:
    """y = x @ weight.T, followed by at most one epilogue.

    gate      gate(y[:, 0::2]) * y[:, 1::2]: the rows of the gate and up matrices alternate.
    residual  y + residual. No later op reads `residual`, so it may be updated in place.
    """

    x: Prepare
    weight: Weight
    gate: Gate | None = None
    residual: "Value | None" = None

    @property
    def width(self) -> int:
        return self.weight.shape[0] // (2 if self.gate else 1)


@dataclass(frozen=True, eq=False)
class Attention:
    """Causal grouped-query attention, with a paged float16 cache of its own.

    A row of `qkv` holds the query heads, then the key heads, then the value heads. Queries and keys are
    normed per head, then turned. All keys and values of a step are stored before any is read, and a
    row sees positions 0 to its own. Scores are divided by sqrt(head_dim).
    """

    qkv: "Value"
    heads: int
    kv_heads: int  # query head h reads key head h // (heads // kv_heads)
    head_dim: int  # a multiple of 4, at most 256
    rope: Rope
    q_norm: Norm | None = None
    k_norm: Norm | None = None

    @property
    def width(self) -> int:
        return self.heads * self.head_dim


@dataclass(frozen=True, eq=False)
class Select:
    """The rows of `x` that need logits. There may be none; in decoding it is all of them."""

    x: "Value"

    @property
    def width(self) -> int:
        return self.x.width


@dataclass(frozen=True, eq=False)
class Sample:
    """A token for each row of `logits`, by that row's `step.Sampling`. Always the last op."""

    logits: Linear


Value = Embed | Linear | Attention | Select
Op = Value | Prepare | Sample
_Op = TypeVar("_Op", bound=Op)


@dataclass
class Plan:
    """The ops of one forward pass, in the order in which they run."""

    context: int  # no position reaches this
    ops: list[Op] = field(default_factory=list)

    def add(self, op: _Op) -> _Op:
        self.ops.append(op)
        return op

    @property
    def logits(self) -> Linear:
        last = self.ops[-1]
        assert isinstance(last, Sample)
        return last.logits

    @property
    def cache_bytes_per_token(self) -> int:
        return sum(4 * op.kv_heads * op.head_dim for op in self.ops if isinstance(op, Attention))


def inputs(op: Op) -> list[Value | Prepare]:
    """The earlier ops whose results `op` reads."""
    return [value for value in vars(op).values() if isinstance(value, Value | Prepare)]
