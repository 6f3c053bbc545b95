"""A model's files, read into one form whatever the container."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

from tritwise.coded import HostMatrix
from tritwise.errors import ModelError
from tritwise.plan import Gate, Rotation, Rule


@dataclass(frozen=True)
class RopeScaling:
    kind: str  # "yarn", "linear" or "llama3"
    factor: float
    original_context: int
    magnitude: float = 1.0  # multiplies cos and sin
    fast_turns: float = 32.0  # frequencies that turn more often in the original context are kept
    slow_turns: float = 1.0  # and those that turn less often are divided by `factor`


@dataclass(frozen=True)
class Recurrence:
    """The Gated DeltaNet layers of a hybrid model."""

    interval: int  # every layer whose number, counted from 1, is a multiple of this has attention instead
    key_heads: int
    value_heads: int
    head_dim: int
    grouped: bool  # the value heads of one key head lie side by side; or else key_heads apart


@dataclass(frozen=True)
class Config:
    """Checked and repaired: every size is positive, and the sizes fit together."""

    family: str  # "llama", "qwen3" (q and k norms), "qwen35" (also gated attention) or "bitnet" (sub-norms)
    layers: int
    width: int
    ffn_width: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int
    norm_eps: float
    gate: Gate
    rule: Rule  # what the projections were trained with: "float" or "int8_per_token"
    rope_theta: float
    rope_dims: int
    rope_scaling: RopeScaling | None = None
    recurrence: Recurrence | None = None

    def is_recurrent(self, layer: int) -> bool:
        return self.recurrence is not None and (layer + 1) % self.recurrence.interval != 0


@dataclass(frozen=True)
class Tensor:
    """Read on demand. Scales are folded in, and q and k rows are in the order that turns halves."""

    shape: tuple[int, ...]
    format: str  # as stored, for display
    nbytes: int  # about what `read` returns
    read: Callable[[], HostMatrix]  # vectors come as float32

    @property
    def dense(self) -> bool:
        """Whether it stays in floats."""
        return self.nbytes >= 2 * prod(self.shape)


def common_rule(tensors: Mapping[str, Tensor], own: Mapping[str, Rule | None], default: Rule) -> Rule:
    """The rule of the layers' quantised matrices, some of which may have their `own`. Floats need none."""
    rules = {
        (own.get(name) or default) == "int8_per_token": name
        for name, tensor in tensors.items()
        if name.startswith("blk.") and len(tensor.shape) == 2 and not tensor.dense
    }
    if len(rules) > 1:
        raise ModelError(
            f"{rules[True]} rounds its inputs per token and {rules[False]} does not, "
            "but tritwise runs all quantised layers with one rule."
        )
    return "int8_per_token" if True in rules else "float" if rules else default


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    config: Config
    tensors: Mapping[str, Tensor]  # under their GGUF names
    # The raw material of the tokenizer, chat template and sampling defaults, for `tritwise.text`:
    metadata: Mapping[str, Any] = field(default_factory=dict)  # a GGUF's keys, with known faults repaired
    folder: Path | None = None  # or the folder that holds tokenizer.json and its companions
    notes: tuple[str, ...] = ()  # what was repaired or inferred, for `tritwise inspect`
    # By tensor name, the rotation that the rows of a matrix were stored with. Its input needs the same.
    rotations: Mapping[str, Rotation] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """For messages. A folder in the Hub's cache is called after a commit, so it gets its repository's."""
        parts = self.path.parts
        if len(parts) > 2 and parts[-2] == "snapshots" and parts[-3].startswith("models--"):
            return parts[-3].removeprefix("models--").replace("--", "/")
        return self.path.name
