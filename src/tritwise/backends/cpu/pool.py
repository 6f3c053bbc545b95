"""The threads that run jobs.

A job is a list of stages, and a stage is a kernel over a range of units. Threads claim units only once
those can run, and whoever finishes a stage opens the next, so nobody waits for a thread that holds no
work: on a busy machine we lose our share and no more. Idle workers spin briefly, then sleep.

A stage's units are dealt out in one range for each thread. A thread claims from the front of its own, which
no other touches meanwhile, so what a kernel prefetches past one claim serves the next. Then it takes from
the far ends of the others'.
"""

import atexit
import ctypes
import os
import struct
import sys
import threading
from functools import partial
from typing import NamedTuple

from numba import int64

from tritwise.backends.cpu import compiler
from tritwise.backends.cpu.compiler import Kernel, compiled
from tritwise.backends.cpu.memory import Buffer
from tritwise.backends.cpu.simd.language import get, inline, put, read
from tritwise.backends.cpu.simd.threads import call, exchange_if, fetch_add, pause, peek, publish
from tritwise.machine import MAX_THREADS

# Byte offsets in the shared state. What different threads write lies on different cache lines.
OPENED, CURRENT, GRAIN, UNFINISHED = 0, 8, 16, 128  # OPENED counts stages
RUNNING, END, THREADS, SCRATCH, SCRATCH_BYTES, YIELD, STOP = range(256, 312, 8)
RANGES, RANGE_BYTES = 512, 128  # each thread's unclaimed units
MAX_UNITS = 1 << 31  # a range is first * MAX_UNITS + end
PAUSES = 2000  # about 50 us; after that a waiting thread offers its core to others
IDLE_YIELDS = 1000  # about half a millisecond without a job, and a worker sleeps


class Stage(NamedTuple):
    kernel: int
    arguments: int
    units: int
    grain: int  # the fewest units worth claiming at once


STAGE_BYTES = 8 * len(Stage._fields)


@inline
def _run(state: int, thread: int, at: int, first: int, end: int) -> None:
    stage = read(Stage, at)
    scratch = get(int64, state + SCRATCH) + thread * get(int64, state + SCRATCH_BYTES)
    call(stage.kernel, (stage.arguments, first, end, scratch))


@inline
def _open(state: int, thread: int, at: int) -> None:
    """Offer the first stage from `at` on that is worth sharing, and run those before it; or end the job."""
    while at < get(int64, state + END):
        units, grain = read(Stage, at)[2:]
        owners = min(get(int64, state + THREADS), (units + grain - 1) // grain)
        if owners > 1:
            put(int64, state + UNFINISHED, units)
            put(int64, state + CURRENT, at)
            publish(state + GRAIN, grain)
            for owner in range(owners):  # no range is empty, so the stage cannot end before the last is out
                first, end = units * owner // owners, units * (owner + 1) // owners
                publish(state + RANGES + owner * RANGE_BYTES, first * MAX_UNITS + end)
            fetch_add(state + OPENED, 1)
            return
        if units:
            _run(state, thread, at, 0, units)
        at += STAGE_BYTES
    publish(state + RUNNING, 0)


@inline
def _drain(state: int, thread: int, owner: int) -> bool:
    """Run what is left of one thread's range, in shares that shrink so that threads finish together."""
    place, done, at = state + RANGES + owner * RANGE_BYTES, 0, 0
    while True:
        unclaimed = peek(place)
        first, end = divmod(unclaimed, MAX_UNITS)
        if first == end:
            break
        # The stage may change until a claim succeeds, so only its grain is read early: any value is safe.
        share = min(end - first, max(1, peek(state + GRAIN), (end - first) // 3))
        start, rest = (first, share * MAX_UNITS) if owner == thread else (end - share, -share)
        if exchange_if(place, unclaimed, unclaimed + rest):
            at, done = get(int64, state + CURRENT), done + share
            _run(state, thread, at, start, start + share)
    if done and fetch_add(state + UNFINISHED, -done) == done:
        _open(state, thread, at + STAGE_BYTES)
    return done > 0


def serve() -> Kernel:
    def kernel(state: int, thread: int, first: int, end: int) -> None:
        """Thread 0 runs the stages from `first` to `end`; the others help until they have long been idle."""
        if thread == 0:
            put(int64, state + END, end)
            publish(state + RUNNING, 1)
            _open(state, thread, first)
        threads, seen = get(int64, state + THREADS), -1
        waited = idle = drained = 0
        while peek(state + RUNNING) or (thread and idle < IDLE_YIELDS and not peek(state + STOP)):
            opened = peek(state + OPENED)
            if opened != seen:
                seen, drained = opened, 0
            if drained < threads:
                if _drain(state, thread, (thread + drained) % threads):
                    waited = idle = 0
                drained += 1
            elif waited < PAUSES:
                waited += 1
                pause()
            else:
                idle += 1
                call(get(int64, state + YIELD), ())

    return kernel


class Pool:
    """Hold `lock` to use it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._state = Buffer(RANGES + MAX_THREADS * RANGE_BYTES, zeroed=True)
        self._words = self._state.array.data.cast("q")
        self._workers: list[tuple[threading.Thread, threading.Lock]] = []
        self._scratch = self.workspace = Buffer(0)  # per thread, and shared by the stages of a job
        self._serve = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(compiled(serve))
        if sys.platform == "win32":
            system = ctypes.windll.kernel32.SwitchToThread
        else:
            system = ctypes.CDLL(None).sched_yield
        self._words[YIELD // 8] = ctypes.cast(system, ctypes.c_void_p).value or 0
        self.run = partial(self._serve, self._state.address, 0)  # the stages from one address to another
        self.arrangement = object()  # a new one whenever a job that was fitted to the pool no longer is
        self._words[THREADS // 8] = 1
        atexit.register(self.close)
        if hasattr(os, "register_at_fork"):  # a child has none of our threads, so it must not count on any
            os.register_at_fork(before=self._freeze, after_in_parent=self._thaw, after_in_child=self._thaw)

    def arrange(self, threads: int, scratch_bytes: int, workspace_bytes: int) -> None:
        """Have that many threads, each with that much scratch, and a workspace for all."""
        words = self._words
        each = max(words[SCRATCH_BYTES // 8], scratch_bytes + -scratch_bytes % 4096)
        if threads != words[THREADS // 8]:
            self.arrangement = object()
            self._dismiss()
        if (threads, each) != (words[THREADS // 8], words[SCRATCH_BYTES // 8]):
            scratch = Buffer(threads * each)
            settings = memoryview(struct.pack("3q", threads, scratch.address, each)).cast("q")
            self._scratch, words[THREADS // 8 : YIELD // 8] = scratch, settings
        if workspace_bytes > self.workspace.array.size:
            self.arrangement, self.workspace = object(), Buffer(workspace_bytes)

    def wake(self) -> None:
        """Call the workers to the next job. Any that are still spinning join every job."""
        if len(self._workers) < self._words[THREADS // 8] - 1:
            self._hire(self._words[THREADS // 8])
        for _, alarm in self._workers:
            if alarm.locked():
                alarm.release()

    def close(self) -> None:
        with self.lock:
            self._dismiss()

    def _hire(self, threads: int) -> None:
        self._words[STOP // 8] = 0
        for index in range(len(self._workers) + 1, threads):
            alarm = threading.Lock()
            worker = threading.Thread(target=self._help, args=(index, alarm), name="tritwise", daemon=True)
            self._workers.append((worker, alarm))
            worker.start()

    def _help(self, index: int, alarm: threading.Lock) -> None:
        while alarm.acquire() and not self._words[STOP // 8]:
            self._serve(self._state.address, index, 0, 0)

    def _dismiss(self) -> None:
        self._words[STOP // 8] = 1
        while self._workers:
            worker, alarm = self._workers[-1]
            while worker.is_alive():
                if alarm.locked():
                    alarm.release()
                worker.join(0.01)
            self._workers.pop()

    def _freeze(self) -> None:
        self.lock.acquire()
        compiler.lock.acquire()
        self._dismiss()

    def _thaw(self) -> None:
        compiler.lock.release()
        self.lock.release()
