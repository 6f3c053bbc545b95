"""Brings a plan's weights to a device."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from tritwise.coded import HostMatrix
from tritwise.machine import get_threads
from tritwise.plan import Embed, Linear, Plan, Weight

MAX_LOADERS = 4  # each holds a few copies of a matrix


def load_weights[Placed](plan: Plan, place: Callable[[HostMatrix], Placed]) -> dict[Weight, Placed]:
    """Several at a time: NumPy lets go of the interpreter while it decodes and copies."""
    ops = (op for op in plan.ops if isinstance(op, Embed | Linear))
    weights = dict.fromkeys(op.table if isinstance(op, Embed) else op.weight for op in ops)

    def load(weight: Weight) -> Placed:
        return place(weight.read())

    with ThreadPoolExecutor(min(get_threads(), MAX_LOADERS), "tritwise-loader") as loaders:
        try:
            placed = loaders.map(load, weights)
        except RuntimeError:  # no work can be handed over once the main thread has ended
            placed = map(load, weights)
        return dict(zip(weights, placed, strict=True))
