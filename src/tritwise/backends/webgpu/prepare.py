"""What a plan does to activations before a product: an RMS norm, then a Hadamard rotation."""

from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from tritwise.backends.base import Backend
from tritwise.backends.webgpu.array import WebGpuArray
from tritwise.backends.webgpu.native import Dispatch
from tritwise.backends.webgpu.norm import norm
from tritwise.backends.webgpu.shaders import Shaders
from tritwise.plan import Norm, Rotation

ROTATE_THREADS = 64
SEGMENT = 1024  # columns for a workgroup that rotates only a part of a row


class Blocks(NamedTuple):
    """What `hadamard.wgsl` needs to know."""

    block: int
    segment: int  # the columns that are in workgroup memory at once: whole blocks

    @classmethod
    def short(cls, block: int) -> "Blocks":
        return cls(block, max(block, SEGMENT))


class Transform(NamedTuple):
    """H(x * gain) / sqrt(mean(x * x) + eps), with the rotation's signs and scale in the gain."""

    gain: WebGpuArray | None = None
    eps: float | None = None  # None for no norm
    block: int | None = None  # None for no rotation

    @classmethod
    def of(cls, backend: Backend, norm: Norm | None, rotation: Rotation | None) -> "Transform":
        factors = [norm.gain] if norm else []
        if rotation:
            factors.append(rotation.signs / np.sqrt(rotation.block))
        gain = backend.upload(np.prod(factors, axis=0).astype(np.float32)) if factors else None
        return cls(gain, float(norm.eps) if norm else None, rotation.block if rotation else None)

    @property
    def params(self) -> dict[str, float]:
        return {} if self.eps is None else {"eps": self.eps}


IDENTITY = Transform()


def transformed(shaders: Shaders, x: WebGpuArray, how: Transform) -> Generator[Dispatch, None, WebGpuArray]:
    """`x` after a transform that is not fused into a product. The result may lie in scratch memory."""
    if how.eps is not None:
        source, x = x, shaders.scratch_like("normed", x)
        yield from norm(shaders, source, None if how.block else how.gain, None, how.eps, False, x)
    if how.block:
        source, x = x, shaders.scratch_like("rotated", x)
        yield rotate(shaders, {"x": source, "gain": how.gain}, how.block, x)
    return x


def rotate(shaders: Shaders, reads: dict, block: int, out: WebGpuArray) -> Dispatch:
    blocks = Blocks.short(block)
    groups = len(out) * -(-out.shape[1] // blocks.segment)
    constants = {"threads": ROTATE_THREADS, "rotation": blocks, "ragged": False}
    return shaders.dispatch("rotate", groups, reads, {"out": out}, {}, **constants)
