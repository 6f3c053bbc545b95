"""Replays a plan as CUDA graphs, one for each `message.Shape` that has been seen, on a stream of its own."""

from collections.abc import Callable

import numpy as np
import torch

from tritwise.backends.base import Program
from tritwise.backends.cuda import message
from tritwise.backends.cuda.forward import Forward
from tritwise.backends.cuda.gpu import Gpu
from tritwise.backends.cuda.message import Shape
from tritwise.backends.cuda.slabs import Slabs
from tritwise.plan import Plan
from tritwise.step import Result, Step


class CudaProgram(Program):
    queues = True

    def __init__(self, gpu: Gpu, plan: Plan) -> None:
        self.stream, self.copy_stream = torch.cuda.Stream(gpu.device), torch.cuda.Stream(gpu.device)
        with torch.cuda.stream(self.stream):
            self.forward = Forward(gpu, plan, self.stream)
        self.graphs: dict[Shape, torch.cuda.CUDAGraph] = {}
        self.pool = torch.cuda.graph_pool_handle()  # graphs run in turn, so they can share their buffers

    def reserve(self, pages: int) -> None:
        self._grow(self.forward.cache, pages)

    def reserve_states(self, states: int) -> None:
        self._grow(self.forward.states, states)

    def _grow(self, slabs: Slabs, count: int) -> None:
        if count > len(slabs.distances):
            with torch.cuda.stream(self.stream):
                slabs.grow(count)

    def submit(self, step: Step) -> Callable[[], Result]:
        forward = self.forward
        shape = message.shape_of(step, forward.limits)
        distances = forward.cache.distances, forward.states.distances
        words = message.encode(step, shape, forward.limits.tile_tokens, *distances)
        count = sum(segment.outputs for segment in step.segments)
        with torch.cuda.stream(self.stream):
            staged = _pinned(words.shape, torch.int64)
            staged.numpy()[:] = words
            forward.words[: len(words)].copy_(staged, non_blocking=True)
            self._run(shape)
            results = _fetch(forward.results[:count]) if shape.samples else None
            logits, done = self._fetch_logits(count) if step.logits else (None, self.stream.record_event())

        def wait() -> Result:
            done.synchronize()
            drawn = np.empty((0, 2), np.int32) if results is None else results.numpy()
            logprobs = drawn.view(np.float32)[:, 1].tolist() if step.logprobs else None
            rows = None if logits is None else logits.numpy()
            if (
                rows is not None and shape.samples
            ):  # a token's logits may be kept, and pinned memory is scarce
                rows = rows.copy()
            return Result(drawn[:, 0].tolist(), rows, logprobs)

        return wait

    def _fetch_logits(self, count: int) -> tuple[torch.Tensor, torch.cuda.Event]:
        """A copy crosses the bus on a second stream, so that the next step need not wait for it."""
        logits = self.forward.logits[:count].clone()
        logits.record_stream(self.copy_stream)
        self.copy_stream.wait_stream(self.stream)
        with torch.cuda.stream(self.copy_stream):
            return _fetch(logits), self.copy_stream.record_event()

    def _run(self, shape: Shape) -> None:
        if shape in self.graphs:
            self.graphs[shape].replay()
            return
        graph = torch.cuda.CUDAGraph()
        with self.forward.gpu.room_for(f"a step of {shape.rows} tokens"):
            self.forward.launch(shape)  # this run is the step, and compiles what the recording needs
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                self.forward.launch(shape)
            finally:
                graph.capture_end()
        self.graphs[shape] = graph


def _pinned(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """PyTorch hands such memory out again only when the copies that use it have finished."""
    return torch.empty(shape, dtype=dtype, pin_memory=True)


def _fetch(source: torch.Tensor) -> torch.Tensor:
    return _pinned(source.shape, source.dtype).copy_(source, non_blocking=True)
