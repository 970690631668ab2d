"""Notes how far running requests have come, for the case that the process dies before they end."""

import asyncio
import time
from collections.abc import Callable
from itertools import islice

from unbroken.telemetry.record import Observer, Record

BEAT_EVERY = 2.0
_GROWTH = 1.25  # so an hour's stream is written some thirty times
_MOST_A_BEAT = 50


class Heartbeat(Observer):
    def __init__(self, write: Callable[[Record], None]) -> None:
        self._write = write
        self._running: dict[str, Record] = {}
        self._timer: asyncio.TimerHandle | None = None

    def started(self, record: Record, traceparent: str | None) -> None:
        self._running[record.id] = record
        self._timer = self._timer or asyncio.get_running_loop().call_later(BEAT_EVERY, self._beat)

    def finished(self, record: Record) -> None:
        self._running.pop(record.id, None)
        record.seen = 0.0

    def _beat(self) -> None:
        now = time.time()
        due = (r for r in self._running.values() if now - r.time >= max(r.seen * _GROWTH, BEAT_EVERY / 2))
        for record in islice(due, _MOST_A_BEAT):
            record.seen = round(now - record.time, 3)
            self._write(record)
        self._timer = asyncio.get_running_loop().call_later(BEAT_EVERY, self._beat) if self._running else None
