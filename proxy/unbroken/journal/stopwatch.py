"""Times a wait for something else, leaving out the time for which this process stood still or was busy."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_TICK = 0.05


class Stopwatch:
    """It counts ticks of the event loop, and a tick that comes late still counts as one."""

    def __init__(self) -> None:
        self.elapsed = 0.0

    @asynccontextmanager
    async def within(self, seconds: float) -> AsyncIterator[None]:
        """Like `asyncio.timeout`."""
        loop = asyncio.get_running_loop()
        timer: asyncio.Handle

        def tick() -> None:
            nonlocal timer
            self.elapsed += _TICK
            if self.elapsed < seconds:
                timer = loop.call_later(_TICK, tick)
            else:
                timeout.reschedule(loop.time())

        async with asyncio.timeout(None) as timeout:
            timer = loop.call_later(_TICK, tick)
            try:
                yield
            finally:
                timer.cancel()
