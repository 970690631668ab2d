"""Runs one turn: carries out its commands, and tells it what comes of them."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Protocol

from unbroken.journal.aliases import Aliases
from unbroken.journal.capture import Tape
from unbroken.recovery import messages as m
from unbroken.recovery.context import TurnContext
from unbroken.recovery.failures import Cause, Reason
from unbroken.recovery.memory import Share
from unbroken.recovery.turn import Turn
from unbroken.telemetry.logs import log
from unbroken.telemetry.record import Record
from unbroken.transport.client import Client
from unbroken.transport.dial import Dial
from unbroken.transport.outlet import Outlet
from unbroken.transport.prefills import Prefills
from unbroken.transport.sleep import SleepWatch
from unbroken.transport.threads import in_a_thread, in_a_thread_if_large
from unbroken.upstreams import outbound
from unbroken.upstreams.headers import Headers
from unbroken.upstreams.health import RouteHealth
from unbroken.upstreams.outbound import Call, Outbound, UpstreamError
from unbroken.upstreams.platforms.base import Adapter
from unbroken.upstreams.reattaching import reattaching

_LOOK_FOR_ROOM_EVERY = 0.02


class Shared(Protocol):
    client: Client
    sleep: SleepWatch
    aliases: Aliases

    def announce(self, record: Record) -> None: ...


class Reply(Protocol):
    """An attempt's answer, in the terms of HTTP whatever carries it."""

    status: int
    headers: Headers

    async def pump(self, consume: Callable[[bytes], None]) -> Cause | None: ...

    def pause(self) -> None: ...

    def resume(self) -> None: ...


Carrier = Callable[[Outbound, Dial, m.Request], AbstractAsyncContextManager[Reply]]
"""Takes an attempt to its upstream, as `Client.send` does."""


class Driver:
    """Each attempt is a task. A body's bytes go from its socket's callback to the client's, and wake none."""

    def __init__(
        self,
        call: Call,
        context: TurnContext,
        health: RouteHealth,
        outlet: Outlet,
        record: Record,
        shared: Shared,
        tape: Tape | None,
        carrier: Carrier | None = None,
    ) -> None:
        self._loop = loop = asyncio.get_running_loop()
        self._clock = loop.time
        self.turn = Turn(context, record, loop.time())
        self.record = record
        self._call = call
        self._health = health
        self._outlet = outlet
        self._shared = shared
        self._tape = tape
        self._carrier = carrier
        self._limits = context.limits
        if tape:
            tape.leading = lambda: self.turn.attempt.number if self.turn.attempt else 0
        self._prefills = Prefills(call, shared.client)
        self._dials: dict[int, Dial] = {}
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._answers: dict[int, Reply] = {}
        self._unread = Share(context.held)  # a released hold is ours until the client reads it
        self._put_off = Share(context.held)
        self._later: asyncio.Task[None] | None = None
        self._timer: asyncio.Handle | None = None
        self._draining: asyncio.Task[None] | None = None
        self._ending: asyncio.Future[m.Finish | m.Abort] = loop.create_future()

    async def play(self) -> None:
        try:
            self.tell(m.Started())
            ending = await self._ending
            self._let_go()
            await (
                self._outlet.finish(ending.success)
                if isinstance(ending, m.Finish)
                else self._outlet.abort(ending.reset)
            )
        except asyncio.CancelledError:
            self.tell(m.ClientLeft())
            raise
        finally:
            self._let_go()
            self._unread.resize(0)
            self._put_off.resize(0)

    def tell(self, news: m.News) -> None:
        self._shared.sleep.look()
        try:
            self.turn.handle(news, self._clock())
            self._carry_out()
        except Exception as bug:
            self._survive(bug)

    def _carry_out(self) -> None:
        while (commands := self.turn.commands) and self._later is None:
            match command := commands.pop(0):
                case m.Send(data):
                    self._send(data)
                case m.SendHead(status, headers):
                    self._outlet.open(status, headers)
                case m.Request(number):
                    self._dials[number] = Dial(command.expendable, earlier=self._dials.values())
                    self._tasks[number] = self._loop.create_task(self._attempt(command))
                case m.Cancel(number) if task := self._tasks.pop(number, None):
                    task.cancel()
                case m.WakeAt(when):
                    self._wake_at(when)
                case m.SetExpendable(number, expendable):
                    self._dials[number].expendable(expendable)
                case m.WatchHealth(upstream):
                    self._health.watch(upstream, self._wake_soon)
                case m.WaitForRoom(share):
                    self._pause_for(partial(self._room_for, share))
                case m.Later():
                    self._put_off.resize(command.holds)
                    self._later = self._loop.create_task(self._take_step(command))
                    self._pause_for(self._outlet.drain)
                case m.Remember():
                    self._shared.aliases.remember(self._call.route, self.record.caller, command)
                case m.Announce():
                    self._shared.announce(self.record)
                case m.Finish() | m.Abort() if not self._ending.done():
                    self._ending.set_result(command)

    async def _take_step(self, later: m.Later) -> None:
        try:
            if later.first:
                await in_a_thread(later.first)
            self._later = None
            self._put_off.resize(0)
            later.step(self._clock())
            self._carry_out()
        except Exception as bug:
            self._later = None
            self.turn.commands.clear()  # they would pass off what the step has left out as whole
            self._survive(bug)

    async def _attempt(self, request: m.Request) -> None:
        call, number, dial = self._call, request.attempt, self._dials[request.attempt]
        patience = self._health.taken_after
        waiting = self._loop.create_task(self._note_if_taken(number, patience)) if patience else None
        try:
            call = reattaching(call, request.place) if request.place else call
            prefill = await self._prefills.proven(request.prefill, request.upstream)
            is_edited = prefill or outbound.needs_editing(call, request.upstream)
            editing = call.document.size if is_edited and call.document else 0  # the body may be compressed
            built = await in_a_thread_if_large(
                editing, partial(outbound.build, call, request.upstream, prefill)
            )
            async with self._carry(built, dial, request) as answer:
                self._answers[number] = answer
                head = m.Answered(number, answer.status, answer.headers, time.time(), prefill)
                adapter = built.adapt and built.adapt(head, self._limits.event_size)
                self.tell(head)
                feed = self._feeder(number)
                cut = await (_pump_through(adapter, answer, feed) if adapter else answer.pump(feed))
                news: m.News = m.Ended(number, cut)
        except UpstreamError as error:
            news = m.Unanswered(number, error.failure, connected=dial.transport is not None)
        except Exception as bug:
            return self._survive(bug)
        finally:
            self._answers.pop(number, None)
            self._tasks.pop(number, None)
            if waiting:
                waiting.cancel()
        return self.tell(news)

    async def _note_if_taken(self, number: int, patience: float) -> None:
        """The time counts from its connection."""
        dial = self._dials[number]
        while (left := dial.connected_at + patience - self._clock() if dial.transport else patience) > 0:  # noqa: ASYNC110
            await asyncio.sleep(left)
        if (answer := self._answers.get(number)) is None or answer.status < 300:
            self._health.note_taken(number)

    def _carry(self, built: Outbound, dial: Dial, request: m.Request) -> AbstractAsyncContextManager[Reply]:
        if self._carrier:
            return self._carrier(built, dial, request)
        return self._shared.client.send(built, dial, request.fresh_connection)

    def _feeder(self, number: int) -> Callable[[bytes], None]:
        take, commands, clock, send = self.turn.feed, self.turn.commands, self._clock, self._send

        def feed(data: bytes) -> None:
            if out := take(number, data, clock()):
                send(out)
            elif commands:
                self._carry_out()

        return partial(self._tape.receive, number, feed) if self._tape else feed

    def _send(self, data: bytes) -> None:
        if self._tape:
            self._tape.deliver(data)
        if self._outlet.send(data):
            return
        self._unread.resize(self._unread.size + len(data))
        self._pause_for(self._outlet.drain)

    async def _room_for(self, share: Share) -> None:
        while not share.may_grow(self._limits.holds_size, self._clock()):  # noqa: ASYNC110
            await asyncio.sleep(_LOOK_FOR_ROOM_EVERY)
        await self._outlet.drain()

    def _pause_for(self, wait: Callable[[], Awaitable[None]]) -> None:
        for answer in self._answers.values():
            answer.pause()
        if self._draining is None and not self.turn.over:
            self._draining = self._loop.create_task(self._resume_after(wait))
            self.turn.handle(m.ClientFellBehind(), self._clock())

    async def _resume_after(self, wait: Callable[[], Awaitable[None]]) -> None:
        while self._later:
            await asyncio.wait([self._later])
        await wait()
        self._unread.resize(0)
        self._draining = None
        self.tell(m.ClientCaughtUp())
        for answer in list(self._answers.values()):
            answer.resume()

    def _wake_at(self, when: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        # Event loops keep time in milliseconds, and may wake in the one before.
        self._timer = self._loop.call_later(max(when - self._clock(), 0) + 0.001, self.tell, m.Woke())

    def _wake_soon(self) -> None:
        self._wake_at(0)

    def _survive(self, bug: Exception) -> None:
        log.error("request %s met a bug", self.record.id, exc_info=bug)
        if not self.turn.over:
            self.tell(m.Interrupted(Reason.INTERNAL))
        elif not self._ending.done():
            self._ending.set_exception(bug)

    def _let_go(self) -> None:
        self._health.unwatch(self._wake_soon)
        for running in (self._timer, self._later, self._draining, *self._tasks.values()):
            if running is not None:
                running.cancel()
        self._timer = self._draining = None


async def _pump_through(adapter: Adapter, answer: Reply, feed: Callable[[bytes], None]) -> Cause | None:
    """The turn, and so its capture, sees only the client's own API."""

    def feed_some(data: bytes) -> None:
        if data:
            feed(data)

    cut = await answer.pump(lambda data: feed_some(adapter.feed(data)))
    feed_some(adapter.end())
    return cut
