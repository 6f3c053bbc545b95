"""One Gated DeltaNet op: its recurrent states, and the dispatches that advance them."""

from collections.abc import Iterator

import numpy as np

from tritwise.backends.webgpu.array import WebGpuArray
from tritwise.backends.webgpu.banks import Banks
from tritwise.backends.webgpu.native import Dispatch
from tritwise.backends.webgpu.rows import StepBuffers
from tritwise.backends.webgpu.shaders import Shaders
from tritwise.plan import CONVOLUTION_TAPS, UNIT_EPS, DeltaNet
from tritwise.step import MAX_SLOTS

CHUNK = 8  # tokens whose q, k and v fit in 16 KiB of workgroup memory


class DeltaLayer:
    def __init__(self, shaders: Shaders, op: DeltaNet, step: StepBuffers) -> None:
        self.shaders, self.op, self.step = shaders, op, step
        state_bytes = 4 * op.head_dim * (op.head_dim + 3 * (CONVOLUTION_TAPS - 1))
        self.memory = Banks(shaders.gpu, op.value_heads, state_bytes, "recurrent states")
        self.taps = shaders.gpu.upload(op.taps.astype(np.float32))
        self.scalars = shaders.gpu.upload(np.concatenate([op.norm.gain, op.decay, op.decay_bias], dtype="f4"))

    def dispatches(
        self, qkvz: WebGpuArray, rates: WebGpuArray, out: WebGpuArray, in_runs: bool
    ) -> Iterator[Dispatch]:
        op, step, shaders = self.op, self.step, self.shaders.baking(len(out) == 1)
        reads = {"qkvz": qkvz.buffer, "rates": rates.buffer, "entries": step.entries}
        reads |= {"taps": self.taps, "scalars": self.scalars}
        constants = {"key_heads": op.key_heads, "value_heads": op.value_heads, "run": op.run}
        constants |= {"threads": op.head_dim, "chunk": CHUNK if in_runs else 1, "turns": step.turns}
        for bank in self.memory.banks:
            groups = min(len(out), MAX_SLOTS) * len(bank.heads)
            writes, params = (
                {"states": bank.buffer, "out": out.buffer},
                {**bank.params, "eps": float(op.norm.eps)},
            )
            yield shaders.dispatch("delta", groups, reads, writes, params, unit_eps=UNIT_EPS, **constants)
