"""One upstream request: its watchdog, and backpressure from a slow client."""

import asyncio
from abc import ABC, abstractmethod

from unbroken.recovery.failures import Cause, Failure, Phase
from unbroken.recovery.memory import Share
from unbroken.recovery.timers import Situation, Watchdog
from unbroken.telemetry.record import Attempt
from unbroken.transport.answer import Answer
from unbroken.transport.outlet import Outlet

_SECOND_LOOK = 0.01


class Relay(ABC):
    """Takes the body of one answer."""

    @property
    def phase(self) -> Phase:
        return Phase.WAITING

    @abstractmethod
    def feed(self, data: bytes) -> None: ...

    @abstractmethod
    def end(self, cut: Cause | None) -> Failure | None:
        """The bytes have stopped, cleanly if `cut` is None. Returns None if the answer was whole."""

    @abstractmethod
    def situation(self) -> Situation: ...


class Run:
    """An attempt while it runs."""

    def __init__(
        self, record: Attempt, watchdog: Watchdog, outlet: Outlet, backlog: Share, relay: Relay
    ) -> None:
        self.record = record
        self.watchdog = watchdog
        self.relay = relay
        self.answer: Answer | None = None
        self.stall: Cause | None = None
        self._outlet = outlet
        self._backlog = backlog
        self._loop = asyncio.get_running_loop()
        self.started = self._loop.time()
        self._timer: asyncio.Handle | None = None
        self._draining: asyncio.Task[None] | None = None

    @property
    def held_up(self) -> bool:
        """Whether the client is the slow side."""
        return self._draining is not None

    def watch(self, scope: asyncio.Timeout) -> None:
        """Make `scope` expire when a timer fires."""
        self._timer = self._loop.call_later(self.watchdog.shortest, self._look, scope)

    def send(self, data: bytes) -> None:
        if self._outlet.send(data):
            return
        # A released hold is ours until the client reads it.
        self._backlog.resize(self._backlog.size + len(data))
        if self._draining is None and self.answer is not None:
            self.answer.pause()
            self._draining = self._loop.create_task(self._resume_when_drained(self.answer))

    def close(self) -> None:
        self.answer = None
        self.record.age = round(self._loop.time() - self.started, 3)
        if self._timer is not None:
            self._timer.cancel()
        if self._draining is not None:
            self._draining.cancel()
        self._timer = self._draining = None

    def _look(self, scope: asyncio.Timeout, overdue: bool = False) -> None:
        now = self._loop.time()
        deadline, cause = self.watchdog.deadline(self.relay.situation())
        if deadline > now or self.held_up:
            wait = self.watchdog.shortest if self.held_up else min(deadline - now, self.watchdog.shortest)
            self._timer = self._loop.call_later(wait + 0.001, self._look, scope)
        elif not overdue:  # if it was this process that stood still, bytes are waiting to be read
            self._timer = self._loop.call_later(_SECOND_LOOK, self._look, scope, True)
        else:
            self.stall = cause
            scope.reschedule(now)

    async def _resume_when_drained(self, answer: Answer) -> None:
        paused_at = self._loop.time()
        await self._outlet.drain()
        self.watchdog.excuse(self._loop.time() - paused_at)
        self._backlog.resize(0)
        self._draining = None
        answer.resume()
