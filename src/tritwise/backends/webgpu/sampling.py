"""Sampling on the device, in two dispatches, so that only the tokens come back."""

from collections.abc import Iterator, Sequence

import numpy as np

from tritwise.backends.webgpu.array import WebGpuArray
from tritwise.backends.webgpu.gpu import round_up
from tritwise.backends.webgpu.native import Dispatch
from tritwise.backends.webgpu.rows import StepBuffers
from tritwise.backends.webgpu.shaders import Shaders
from tritwise.step import MAX_OUTPUTS, Sampling

DRAWN = np.dtype([("token", np.int32), ("log_probability", np.float32)])
SURVEY_THREADS = 64
MAX_BLOCKS = 1024  # the second pass lists them in workgroup memory


class Sampler:
    def __init__(self, shaders: Shaders, step: StepBuffers, vocabulary: int) -> None:
        self.shaders, self.gpu, self.step = shaders, shaders.gpu, step
        self.block_quads = round_up(-(-vocabulary // (4 * MAX_BLOCKS)), SURVEY_THREADS)
        self.blocks = -(-vocabulary // (4 * self.block_quads))
        self.mask_words = -(-vocabulary // 32)
        self.masks = self.gpu.allocate(2 * MAX_OUTPUTS * self.mask_words * 4)
        self.results = self.gpu.allocate(MAX_OUTPUTS * DRAWN.itemsize)

    def write(self, samplings: Sequence[Sampling]) -> None:
        for output, sampling in enumerate(samplings):
            for index, tokens in enumerate((sampling.seen, sampling.allowed), 2 * output):
                if tokens is not None:
                    self.gpu.write(self.masks, np.ascontiguousarray(tokens), index * self.mask_words * 4)

    def dispatches(self, logits: WebGpuArray) -> Iterator[Dispatch]:
        blocks, step = len(logits) * self.blocks, self.step
        sizes = {"keys": 16 * self.block_quads, "summaries": 16}
        survey = {name: self.shaders.scratch(name, blocks * size) for name, size in sizes.items()}
        constants = {"block_quads": self.block_quads, "blocks": self.blocks, "turns": step.turns}
        reads = {"logits": logits, "entries": step.entries}
        yield self.shaders.dispatch(
            "survey",
            blocks,
            {**reads, "masks": self.masks, "sampled": step.sampled},
            survey,
            {"mask_words": self.mask_words},
            threads=SURVEY_THREADS,
            **constants,
        )
        software = self.gpu.adapter.software
        roomy = self.gpu.thread_limit >= 1024 and self.gpu.subgroups
        tile = {"threads": 64 if software else 1024 if roomy else 256, "ahead": 1 if software else 4}
        writes = {"results": self.results, "sampled": step.sampled}
        yield self.shaders.dispatch("sample", len(logits), reads | survey, writes, {}, **tile, **constants)
