"""Sampling, defined.

The token is the arg max of logit / temperature + Gumbel noise over the tokens that the filters keep.
That is an exact draw from their softmax, and needs no order among them. The noise is a hash of the key
and the token, so every device draws the same token from the same logits, up to rounding.
"""

import numpy as np

from tritwise.step import Sampling


def sample(logits: np.ndarray, sampling: Sampling, own_token: int, ids: np.ndarray | None = None) -> int:
    """Draw from float32 `logits`: those of the ascending `ids`, or else of the whole vocabulary."""
    ids = np.arange(len(logits)) if ids is None else ids
    if not logits.max() < np.inf:
        return -1
    if sampling.allowed is not None:  # often only a few
        kept = np.flatnonzero(_bits(sampling.allowed)[ids])
        ids, logits = ids[kept], logits[kept]
    logits = adjust(logits, sampling, own_token, ids)
    if sampling.temperature == 0:
        return int(ids[logits.argmax()])
    if 0 < sampling.top_k < len(logits):  # ties with the last are kept, here and for top-p
        kept = np.flatnonzero(logits >= np.partition(logits, -sampling.top_k)[-sampling.top_k])
        ids, logits = ids[kept], logits[kept]
    scaled = (logits.astype(np.float64) - logits.max()) / sampling.temperature
    weights, least = np.exp(scaled), sampling.min_p
    if sampling.top_p < 1:  # keep a token while the likelier ones hold less than top_p
        ranked = np.sort(weights)[::-1]
        mass = np.cumsum(ranked)
        least = max(least, ranked[np.searchsorted(mass, sampling.top_p * mass[-1])])
    kept = np.flatnonzero(weights >= least)
    return int(ids[kept[(scaled[kept] + gumbel(sampling.key, ids[kept])).argmax()]])


def adjust(logits: np.ndarray, sampling: Sampling, own_token: int, ids: np.ndarray) -> np.ndarray:
    """Apply the repetition penalty and the mask. Neither changes the order of one token's values."""
    if sampling.penalty != 1:
        repeated = ids == own_token
        if sampling.seen is not None:
            repeated |= _bits(sampling.seen)[ids]
        penalty = np.float32(sampling.penalty)
        logits = np.where(repeated, np.where(logits > 0, logits / penalty, logits * penalty), logits)
    if sampling.allowed is not None:
        logits = np.where(_bits(sampling.allowed)[ids], logits, -np.inf)
    return logits


def gumbel(key: int, ids: np.ndarray) -> np.ndarray:
    """log1p keeps all 32 bits of the small uniforms, which are the ones that let a rare token win."""
    bits = _mix(_mix(ids.astype(np.uint32)) + np.uint32(key))
    return -np.log(-np.log1p(-(bits + 0.5) / 2**32))


def log_probability(logits: np.ndarray, token: int) -> float:
    shifted = logits - logits.max()
    return float(shifted[token] - np.log(np.exp(shifted).sum(dtype=np.float64)))


def _mix(h: np.ndarray) -> np.ndarray:
    """MurmurHash3's 32-bit finaliser."""
    h = (h ^ h >> 16) * np.uint32(0x85EBCA6B)
    h = (h ^ h >> 13) * np.uint32(0xC2B2AE35)
    return h ^ h >> 16


def _bits(tokens: np.ndarray) -> np.ndarray:
    return np.unpackbits(tokens.view(np.uint8), bitorder="little").view(bool)
