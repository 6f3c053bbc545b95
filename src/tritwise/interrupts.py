"""Where Ctrl-C lands."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


@contextmanager
def interruptible() -> Iterator[None]:
    """Ctrl-C raises KeyboardInterrupt in this block, which has something to clean up or to go back to.

    Elsewhere it ends a command at once. An exception would wait for a kernel to return, and be lost if it
    came up in a callback of the compiler.
    """
    ends_process = signal.getsignal(signal.SIGINT) is signal.SIG_DFL
    if ends_process:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        if ends_process:
            signal.signal(signal.SIGINT, signal.SIG_DFL)


class HeldInterrupt:
    """Delivers a SIGINT when the block ends. A second one is delivered at once."""

    def __enter__(self) -> None:
        self._held = False
        self._handler: Any = None
        if threading.current_thread() is threading.main_thread():  # no other thread is interrupted
            self._handler = signal.getsignal(signal.SIGINT)
        if callable(self._handler):
            signal.signal(signal.SIGINT, self._hold)

    def __exit__(self, *raised: object) -> None:
        if callable(self._handler):
            signal.signal(signal.SIGINT, self._handler)
            if self._held:
                self._handler(signal.SIGINT, None)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        self._held = not self._held
        if not self._held:
            signal.signal(signal.SIGINT, self._handler)
            self._handler(number, frame)
