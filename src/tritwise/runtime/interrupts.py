"""Keeps Ctrl-C from landing in the middle of a step."""

import signal
import threading
from types import FrameType
from typing import Any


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
