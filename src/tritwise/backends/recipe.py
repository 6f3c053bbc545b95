"""How a training layer rounds its master weights."""

from typing import NamedTuple

import numpy as np

from tritwise.coded import Coding

SMALLEST_SCALE = 1e-5  # BitNet's
WHOLE = 0  # the `group` of one scale for the whole matrix


class Recipe(NamedTuple):
    """scale = max(mean |w| of a group, SMALLEST_SCALE), then rounded to float16 if `half`.

    With 2 bits the level is sign(w) where |w| > scale / 2, and otherwise 0. With 1 bit it is -1 where
    w < 0, and otherwise +1. A group with a weight that is not finite gets such a scale too.
    """

    bits: int
    group: int  # WHOLE; K; or a power of two from 16 up that divides K
    half: bool

    def coding(self, shape: tuple[int, int]) -> Coding:
        return Coding(shape, self.bits, 1, self.group or shape[1], np.dtype(np.float32))
