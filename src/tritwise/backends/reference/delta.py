"""The Gated DeltaNet op, defined one token at a time."""

from typing import NamedTuple

import numpy as np

from tritwise.backends.reference import kernels
from tritwise.plan import CONVOLUTION_TAPS, UNIT_EPS, DeltaNet


class State(NamedTuple):
    """What one op remembers of a sequence."""

    history: np.ndarray  # [CONVOLUTION_TAPS - 1, channels]: the last inputs of the convolution
    memory: np.ndarray  # [value_heads, head_dim of keys, head_dim of values]


def empty_state(op: DeltaNet) -> State:
    history = np.zeros((CONVOLUTION_TAPS - 1, op.channels))
    return State(history, np.zeros((op.value_heads, op.head_dim, op.head_dim)))


@np.errstate(invalid="ignore")
def delta_net(op: DeltaNet, qkvz: np.ndarray, rates: np.ndarray, state: State) -> tuple[np.ndarray, State]:
    """The outputs for consecutive tokens of one sequence, and the state after the last."""
    count = len(qkvz)
    window = np.concatenate([state.history, qkvz[:, : op.channels]])
    terms = [window[tap : tap + count] * op.taps[tap] for tap in range(CONVOLUTION_TAPS)]
    mixed = kernels.silu(np.sum(terms, axis=0))
    q, k, v = np.split(mixed.reshape(count, -1, op.head_dim), [op.key_heads, 2 * op.key_heads], axis=1)
    key_head = np.arange(op.value_heads) // op.run % op.key_heads
    q, k = _unit(q)[:, key_head] / np.sqrt(op.head_dim), _unit(k)[:, key_head]

    alpha, beta = np.split(rates.astype(np.float64), 2, axis=1)
    kept = np.exp(op.decay * np.logaddexp(0, alpha + op.decay_bias))  # [T, value_heads]
    strength = kernels.sigmoid(beta)

    memory = state.memory
    out: np.ndarray = np.empty(v.shape)
    for t in range(count):
        memory = memory * kept[t, :, None, None]
        change = strength[t, :, None] * (v[t] - np.einsum("hk,hkv->hv", k[t], memory))
        memory = memory + k[t, :, :, None] * change[:, None, :]
        out[t] = np.einsum("hk,hkv->hv", q[t], memory)
    out = kernels.norm(out, op.norm.gain, None, op.norm.eps, center=False).reshape(count, op.width)
    return out * kernels.silu(qkvz[:, op.channels :].astype(np.float64)), State(window[count:], memory)


def _unit(x: np.ndarray) -> np.ndarray:
    return x / np.sqrt(np.square(x).sum(-1, keepdims=True) + UNIT_EPS)
