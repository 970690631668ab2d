"""Notices that the machine has slept, or that this process was stopped."""

import asyncio
import time
from collections.abc import Callable

_LOOK_EVERY = 1.0
_LEAST_SLEEP = 5.0


class SleepWatch:
    """The wall clock always runs on. The event loop's stands still on Linux, but not on macOS."""

    def __init__(self, on_waking: Callable[[float], None]) -> None:
        """`on_waking` is told how long the sleep was by the event loop's clock."""
        self._on_waking = on_waking
        self._loop = asyncio.get_running_loop()
        self._wall, self._own = time.time(), self._loop.time()
        self._timer = self._loop.call_later(_LOOK_EVERY, self._tick)

    def look(self) -> None:
        """Call it before acting on a timer or a pooled connection: either can come first after a sleep."""
        wall, own = self._wall, self._own
        self._wall, self._own = time.time(), self._loop.time()
        if self._wall - wall > _LOOK_EVERY + _LEAST_SLEEP:
            self._on_waking(self._own - own)

    def close(self) -> None:
        self._timer.cancel()

    def _tick(self) -> None:
        self._timer = self._loop.call_later(_LOOK_EVERY, self._tick)
        self.look()
