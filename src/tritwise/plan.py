"""A forward pass as a flat list of logical ops. Models record it once; back ends compile it.

Every value is float32 [rows, width]. The rows are the step's tokens, and after `Select` only those
that need logits. An op is its own result: later ops name it as their input. How activations are laid
out, and which ops are fused, is each back end's own business. `backends/reference` defines each op.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from tritwise.coded import HostMatrix

Rule = Literal["float", "int8", "int8_per_token"]  # how activations may be rounded
Gate = Literal["silu", "relu2"]
Extension = Literal["Hadamard rotation", "gated attention", "Gated DeltaNet"]  # what a back end may lack

ROTATION_BLOCKS = (32, 64, 128, 256, 512, 1024, 2048, 4096)
DELTA_HEAD_DIMS = (32, 64, 128)
CONVOLUTION_TAPS = 4
UNIT_EPS = 1e-6  # added to a sum of squares, where DeltaNet scales a head to length 1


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
class Rotation:
    """H(signs * x), with the inverse signs * H(x).

    H multiplies each run of `block` values by the matrix (-1)^popcount(i & j) / sqrt(block).
    """

    signs: np.ndarray  # float32 [width], each 1 or -1
    block: int  # one of ROTATION_BLOCKS; it divides the width


@dataclass(frozen=True, eq=False)
class Embed:
    """Each token's row of `table`, with `rotation` undone."""

    table: Weight
    rotation: Rotation | None = None

    @property
    def width(self) -> int:
        return self.table.shape[1]


@dataclass(frozen=True, eq=False)
class Prepare:
    """Makes `x` ready for `Linear`: normalises it, rotates it, then rounds it by `rule`.

    Dense weights take the "int8" rule as "float", and are never given "int8_per_token".
    """

    x: "Value"
    norm: Norm | None
    rule: Rule
    rotation: Rotation | None = None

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

    If `gated`, the row ends with `width` more values, whose sigmoids multiply the result.
    """

    qkv: "Value"
    heads: int
    kv_heads: int  # query head h reads key head h // (heads // kv_heads)
    head_dim: int  # a multiple of 4, at most 256
    rope: Rope
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    gated: bool = False

    @property
    def width(self) -> int:
        return self.heads * self.head_dim


@dataclass(frozen=True, eq=False)
class DeltaNet:
    """Gated DeltaNet: a causal convolution, then a recurrence over a float32 matrix S for each value head.

    A row of `qkvz` holds the query heads, the key heads, the value heads, and a gate z as wide as the
    values. A row of `rates` holds alpha for every value head, then beta. For each token in turn:

        q, k, v = silu(sum of taps[i] * the inputs of the token 3 - i before this one)
        q, k    = each head scaled to length 1, and q divided by sqrt(head_dim)
        S      *= exp(decay * softplus(alpha + decay_bias))
        S      += outer(k, sigmoid(beta) * (v - k @ S))
        result  = norm(q @ S) * silu(z)

    S and the last three inputs are the op's share of a state, which `step.Segment` names.
    """

    qkvz: "Value"
    rates: "Value"
    key_heads: int  # and as many query heads
    value_heads: int  # a multiple of key_heads
    run: int  # value head h reads key head h // run % key_heads; 1, or value_heads // key_heads
    head_dim: int  # one of DELTA_HEAD_DIMS
    taps: np.ndarray  # float32 [CONVOLUTION_TAPS, channels]
    decay: np.ndarray  # float32 [value_heads], not positive
    decay_bias: np.ndarray  # float32 [value_heads]
    norm: Norm  # of one head

    @property
    def width(self) -> int:
        return self.value_heads * self.head_dim

    @property
    def channels(self) -> int:
        """The width of q, k and v together."""
        return 2 * self.key_heads * self.head_dim + self.width

    @property
    def state_bytes(self) -> int:
        return 4 * (self.width * self.head_dim + (CONVOLUTION_TAPS - 1) * self.channels)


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


Value = Embed | Linear | Attention | DeltaNet | Select
Op = Value | Prepare | Sample


@dataclass
class Plan:
    """The ops of one forward pass, in the order in which they run."""

    context: int  # no position reaches this
    ops: list[Op] = field(default_factory=list)

    def add[Kind: Op](self, op: Kind) -> Kind:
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

    @property
    def state_bytes(self) -> int:
        """The size of one recurrent state; 0 if the plan needs none."""
        return sum(op.state_bytes for op in self.ops if isinstance(op, DeltaNet))

    @property
    def extensions(self) -> set[Extension]:
        used: set[Extension] = set()
        for op in self.ops:
            if isinstance(op, Embed | Prepare) and op.rotation:
                used.add("Hadamard rotation")
            elif isinstance(op, Attention) and op.gated:
                used.add("gated attention")
            elif isinstance(op, DeltaNet):
                used.add("Gated DeltaNet")
        return used


def inputs(op: Op) -> list[Value | Prepare]:
    """The earlier ops whose results `op` reads."""
    return [value for value in vars(op).values() if isinstance(value, Value | Prepare)]


def sources(op: Op) -> list[Value]:
    """The same for a back end whose products prepare their own input, so that `Prepare` is looked through."""
    return [each.x if isinstance(each, Prepare) else each for each in inputs(op)]
