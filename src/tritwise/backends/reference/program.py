"""The ops of a plan, defined."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache

import numpy as np

from tritwise.backends.base import Program
from tritwise.backends.reference import kernels
from tritwise.backends.reference.delta import State, delta_net, empty_state
from tritwise.backends.reference.sampling import log_probability, sample
from tritwise.plan import Attention, DeltaNet, Embed, Linear, Norm, Op, Plan, Prepare, Rope, Select
from tritwise.step import EMPTY, PAGE_TOKENS, PREVIOUS, Result, Rows, Step


class ReferenceProgram(Program):
    """Takes the "int8" rule as "float": it is the yardstick for how well others round."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.read = cache(lambda weight: weight.read())
        self.cache: dict[Attention, dict[tuple[int, int], np.ndarray]] = defaultdict(dict)
        self.states: dict[tuple[DeltaNet, int], State] = {}
        self.sampled: dict[int, int] = {}

    def reserve(self, pages: int) -> None:
        """The cache is a dictionary, which grows by itself."""

    def reserve_states(self, states: int) -> None:
        """So are the states."""

    def submit(self, step: Step) -> Callable[[], Result]:
        rows = step.rows()
        for row in np.flatnonzero(rows.tokens == PREVIOUS):
            rows.tokens[row] = self.sampled[rows.slots[row]]
        values: dict[Op, np.ndarray] = {}
        for op in self.plan.ops[:-1]:
            values[op] = self._evaluate(op, values, step, rows).astype(np.float32)
        logits = values[self.plan.logits]
        tokens = []
        for own, row, sampling in zip(logits, rows.outputs, step.samplings, strict=False):
            tokens.append(sample(own, sampling, rows.tokens[row]))
            self.sampled[rows.slots[row]] = tokens[-1]
        logprobs = list(map(log_probability, logits, tokens)) if step.logprobs else None
        return lambda: Result(tokens, logits if step.logits else None, logprobs)

    def _evaluate(self, op: Op, values: dict[Op, np.ndarray], step: Step, rows: Rows) -> np.ndarray:
        match op:
            case Embed():
                x = kernels.to_float64(self.read(op.table)[rows.tokens])
                return op.rotation.signs * kernels.hadamard(x, op.rotation.block) if op.rotation else x
            case Prepare():
                x = _normed(values[op.x], op.norm)
                return kernels.hadamard(op.rotation.signs * x, op.rotation.block) if op.rotation else x
            case Linear():
                rule = "float" if op.x.rule == "int8" else op.x.rule
                y = kernels.linear(values[op.x], self.read(op.weight), None, rule)
                if op.gate:
                    return GATES[op.gate](y[:, 0::2]) * y[:, 1::2]
                return y if op.residual is None else y + values[op.residual]
            case Attention() if op.gated:
                qkv, gates = np.split(values[op.qkv], [-op.width], axis=1)
                return self._attend(op, qkv, step, rows) * kernels.sigmoid(gates.astype(np.float64))
            case Attention():
                return self._attend(op, values[op.qkv], step, rows)
            case DeltaNet():
                return self._recur(op, values[op.qkvz], values[op.rates], step, rows)
            case Select():
                return values[op.x][rows.outputs]
        raise AssertionError(op)

    def _recur(self, op: DeltaNet, qkvz: np.ndarray, rates: np.ndarray, step: Step, rows: Rows) -> np.ndarray:
        out = np.empty((len(qkvz), op.width))
        for segment in step.segments:
            own = rows.slots == segment.slot
            state = empty_state(op) if segment.state_in == EMPTY else self.states[op, segment.state_in]
            out[own], self.states[op, segment.state_out] = delta_net(op, qkvz[own], rates[own], state)
        return out

    def _attend(self, op: Attention, qkv: np.ndarray, step: Step, rows: Rows) -> np.ndarray:
        q, k, v = np.split(qkv.reshape(len(qkv), -1, op.head_dim), [op.heads, op.heads + op.kv_heads], 1)
        q = _turned(_normed(q, op.q_norm), op.rope, rows.positions)
        k = _turned(_normed(k, op.k_norm), op.rope, rows.positions)
        stored, pages = self.cache[op], {segment.slot: segment.pages for segment in step.segments}

        def place(slot: int, position: int) -> tuple[int, int]:
            return pages[slot][position // PAGE_TOKENS], position % PAGE_TOKENS

        for row, (slot, position) in enumerate(zip(rows.slots, rows.positions, strict=True)):
            stored[place(slot, position)] = np.stack([k[row], v[row]]).astype(np.float16)
        out = np.empty(q.shape)
        for row, (slot, position) in enumerate(zip(rows.slots, rows.positions, strict=True)):
            past = [stored[place(slot, p)] for p in range(position + 1)]
            keys, values = np.stack(past, axis=2).astype(np.float64)  # each [kv_heads, positions, head_dim]
            scores = q[row].reshape(op.kv_heads, -1, op.head_dim) @ keys.mT / np.sqrt(op.head_dim)
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            out[row] = (weights @ values / weights.sum(-1, keepdims=True)).reshape(op.heads, -1)
        return out.reshape(len(out), op.width)


GATES = {
    "silu": kernels.silu,
    "relu2": lambda x: np.square(np.maximum(x, 0)),
}


def _normed(x: np.ndarray, norm: Norm | None) -> np.ndarray:
    return x if norm is None else kernels.norm(x, norm.gain, None, norm.eps, center=False)


def _turned(x: np.ndarray, rope: Rope, positions: np.ndarray) -> np.ndarray:
    angles = (positions.astype(np.float32)[:, None, None] * rope.frequencies).astype(np.float64)
    cos, sin = rope.magnitude * np.cos(angles), rope.magnitude * np.sin(angles)
    low, high, rest = np.split(x, [len(rope.frequencies), 2 * len(rope.frequencies)], axis=-1)
    return np.concatenate([low * cos - high * sin, high * cos + low * sin, rest], axis=-1)
