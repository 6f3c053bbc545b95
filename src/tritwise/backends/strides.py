"""Stride arithmetic that the back ends share."""

from collections.abc import Sequence


def collapse(shape: Sequence[int], *strides: Sequence[int]) -> list[tuple[int, ...]]:
    """Merge the axes that every array steps through evenly, and drop those of length 1.

    Returns (length, stride in the first array, stride in the second, ...) for each axis that is left,
    outermost first, and at least one.
    """
    axes: list[tuple[int, ...]] = []
    for length, *steps in zip(shape, *strides, strict=False):
        if length == 1:
            continue
        if axes and all(outer == step * length for outer, step in zip(axes[-1][1:], steps, strict=True)):
            length *= axes.pop()[0]
        axes.append((length, *steps))
    return axes or [(1, *(0 for _ in strides))]
