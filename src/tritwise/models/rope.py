"""The frequencies of rotary position embeddings, with each way of stretching them."""

from collections.abc import Callable
from math import ceil, floor, log, tau

import numpy as np

from tritwise.checkpoints.checkpoint import Config, RopeScaling
from tritwise.plan import Rope


def rope(config: Config, divisors: np.ndarray | None = None) -> Rope:
    """`divisors` is a GGUF's `rope_freqs`, which is how that container spells Llama 3's scaling."""
    frequencies = config.rope_theta ** -(np.arange(0, config.rope_dims, 2) / config.rope_dims)
    magnitude = 1.0
    if scaling := config.rope_scaling:
        stretched = _STRETCHED[scaling.kind](frequencies, scaling, config.rope_theta)
        frequencies = frequencies * (1 - stretched + stretched / scaling.factor)
        magnitude = scaling.magnitude
    if divisors is not None:
        frequencies = frequencies / divisors
    return Rope(frequencies.astype(np.float32), magnitude)


def _linear(frequencies: np.ndarray, scaling: RopeScaling, theta: float) -> np.ndarray:
    return np.ones_like(frequencies)


def _llama3(frequencies: np.ndarray, scaling: RopeScaling, theta: float) -> np.ndarray:
    """A ramp that is straight in the number of turns."""
    turns = frequencies * scaling.original_context / tau
    return _ramp(-turns, -scaling.fast_turns, -scaling.slow_turns)


def _yarn(frequencies: np.ndarray, scaling: RopeScaling, theta: float) -> np.ndarray:
    """A ramp that is straight in the index of the pair, and starts and ends on whole indices."""
    pairs = len(frequencies)

    def index(turns: float) -> float:
        return pairs * log(scaling.original_context / (tau * turns)) / log(theta)

    first = max(floor(index(scaling.fast_turns)), 0)
    last = min(ceil(index(scaling.slow_turns)), 2 * pairs - 1)
    return _ramp(np.arange(pairs), first, last)


def _ramp(x: np.ndarray, start: float, end: float) -> np.ndarray:
    return np.clip((x - start) / max(end - start, 1e-3), 0, 1)


# How far each frequency moves, from 0 (kept) to 1 (divided by the factor).
_STRETCHED: dict[str, Callable[[np.ndarray, RopeScaling, float], np.ndarray]] = {
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
