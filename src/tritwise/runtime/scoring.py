"""How well a model predicts given tokens."""

import sys
from math import exp, log

import numpy as np

from tritwise.errors import ArgumentError, ModelError
from tritwise.runtime.engine import Engine


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def divergence(expected: np.ndarray, actual: np.ndarray) -> float:
    """The mean KL divergence, in nats, between the distributions of two sets of rows of logits."""
    p, q = log_softmax(expected.astype(np.float64)), log_softmax(actual.astype(np.float64))
    return float((np.exp(p) * (p - q)).sum(-1).mean())


def perplexity(engine: Engine, tokens: list[int], window: int, leading: list[int]) -> float:
    """Every token after the first is predicted once, from at most `window` tokens before it.

    Windows do not overlap. Each after the first is given the `leading` tokens (BOS) too.
    """
    if len(tokens) < 2:
        raise ArgumentError(f"Perplexity needs at least 2 tokens, but the text has {len(tokens)}.")
    total, start = 0.0, 0
    while start < len(tokens) - 1:
        prefix = leading if start else []
        end = min(start + window - len(prefix), len(tokens) - 1)
        total += sum(engine.log_probabilities(prefix + tokens[start : end + 1], len(prefix)))
        start = end
    if not (loss := -total / (len(tokens) - 1)) < log(sys.float_info.max):
        raise ModelError("The perplexity is not finite, so the model's weights are probably damaged.")
    return exp(loss)
