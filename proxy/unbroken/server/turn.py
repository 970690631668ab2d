"""One client request, from its first attempt to one complete answer or one loud failure."""

import asyncio
import math
import random
from functools import cached_property, partial

from unbroken.config import Limits
from unbroken.recovery.failures import Cause, Failure, Phase, Reason, Verdict
from unbroken.recovery.memory import Share
from unbroken.recovery.plan import CLOCK_STEP, Exposure, Link, Plan
from unbroken.recovery.roles import Prefill
from unbroken.recovery.timers import Watchdog
from unbroken.server.aliases import Alias
from unbroken.server.attempt import Run
from unbroken.server.ending import Ending, Setback
from unbroken.server.intake import in_a_thread_if_large
from unbroken.server.services import Services
from unbroken.server.streaming import StreamRelay
from unbroken.server.whole import Unanswered, WholeRelay
from unbroken.telemetry.logs import log
from unbroken.telemetry.record import Attempt, Outcome, Record, Stage
from unbroken.transport.answer import Answer
from unbroken.transport.client import Dial, UpstreamError
from unbroken.transport.outlet import Outlet
from unbroken.upstreams import outbound
from unbroken.upstreams.breaker import Breaker, Permit, Result
from unbroken.upstreams.headers import caller_of
from unbroken.upstreams.health import Target
from unbroken.upstreams.outbound import Call

_MOST_STAGES = 64


class Turn:
    def __init__(
        self, call: Call, outlet: Outlet, record: Record, limits: Limits, services: Services
    ) -> None:
        self.record = record
        self.run: Run | None = None
        self._call = call
        self._outlet = outlet
        self._limits = limits
        self._services = services
        self._clock = services.loop.time
        self._started = self._clock()
        self._held = Share(services.held)
        self._backlog = Share(services.held)
        self._scope: asyncio.Timeout | None = None
        self._fresh = call.facts.side_effects  # a pooled connection's failure would not prove anything
        upstreams = call.route.upstreams
        links = [
            Link(call.continues_at(i), usable=call.pinned_to in (None, i)) for i in range(len(upstreams))
        ]
        self._plan = Plan(call.policy, links, call.facts.side_effects, random.random)
        self._relay = None
        if call.dialect and call.facts.streaming:
            self._relay = StreamRelay(
                call, call.dialect, self._plan, outlet, record, limits, services, self._enter
            )
        self._ending = Ending(call, outlet, record, self._relay)

    async def play(self) -> None:
        try:
            reason = await self._attempt_until_decided()
            if self._relay:
                self._relay.close()
            await (self._ending.succeed(self.run) if reason is None else self._ending.give_up(reason))
        except asyncio.CancelledError:
            self._client_left()
            raise
        finally:
            self._held.resize(0)
            self._backlog.resize(0)
            if self._relay:
                self._relay.close()
                self.record.sealed = self._relay.stream.sealed
                self.record.retracted = self._relay.stream.retracted
                self.record.usage = self.record.usage or self._relay.stream.reader.usage

    def interrupt(self) -> None:
        """The proxy is shutting down: end with the dialect's error."""
        if self._scope is not None and not self._scope.expired():
            self._scope.reschedule(self._clock())

    async def _attempt_until_decided(self) -> Reason | None:
        try:
            async with asyncio.timeout(None) as self._scope:
                while await self._wait_for_upstream():
                    run, failure = await self._attempt()
                    if failure is None:
                        self._sign_whole_answer(run)
                        return None
                    if reason := self._decide(run, failure):
                        return reason
                    await asyncio.sleep(0)  # lets the last attempt's socket close before the next one opens
                return Reason.BREAKER
        except TimeoutError:
            return None if self._delivered_whole() else Reason.SHUTDOWN
        except Exception:
            log.exception("request %s met a bug", self.record.id)
            return Reason.INTERNAL
        finally:
            self._scope = None

    async def _wait_for_upstream(self) -> bool:
        """Sit out backoff and open breakers. False if that would take longer than `retry.wait`."""
        plan = self._plan
        while True:
            now = self._clock()
            index, wait = plan.choose(self._exposure(), now, self._open_until)
            if wait <= CLOCK_STEP:
                plan.current = index
                return True
            breaker = self._breaker(index)
            probe_may_end_sooner = breaker and breaker.state == "half-open" and plan.wait_left > CLOCK_STEP
            if not (plan.fits(wait) or probe_may_end_sooner):
                self._ending.retry_after = math.ceil(wait)
                return False
            self._enter(Stage.BACKING_OFF)
            if self._relay:
                self._relay.pacer.retrying = True
            await (breaker.wait if breaker else asyncio.sleep)(min(wait, plan.wait_left))
            plan.wait_left -= max(self._clock() - now, CLOCK_STEP)

    async def _attempt(self) -> tuple[Run, Failure | None]:
        index = self._plan.current
        breaker = self._breaker(index)
        permit = breaker.admit(self.record.id) if breaker else Permit(self.record.id, 0)
        self._plan.start(index, permit.probe)
        run, prefill = self._begin(index)
        result = Result.NEUTRAL
        try:
            failure = await self._exchange(
                run, index, prefill, partial(breaker.accept, permit) if breaker else None
            )
            if failure is None:
                result = Result.GOOD
            elif failure.providers_fault:
                result = Result.BAD
            return run, failure
        finally:
            run.close()
            if self._delivered_whole():
                result = Result.GOOD
            if result is Result.GOOD:
                self._services.health.allowance(self._target(index)).earn()
            if breaker:
                breaker.settle(permit, result)

    def _begin(self, index: int) -> tuple[Run, Prefill | None]:
        upstream, now = self._call.route.upstreams[index], self._clock()
        prefill = None
        if self._relay and self._exposure() is Exposure.TEXT:
            prefill = self._relay.stream.prefill(upstream.continues)
        attempt = Attempt(upstream.name, round(now - self._started, 3), probe=self._plan.probing)
        attempt.continuation = prefill is not None
        self.record.attempts.append(attempt)
        watchdog = Watchdog(upstream.timeouts, self._plan.links[index].stalls, now)
        self.run = Run(attempt, watchdog, self._outlet, self._backlog, self._relay or Unanswered())
        if self._relay:
            self._relay.begin(self.run, self._call.route.mark(index), prefill)
        self._enter(Stage.WAITING)
        return self.run, prefill

    async def _exchange(
        self, run: Run, index: int, prefill: Prefill | None, accepted: "partial[None] | None"
    ) -> Failure | None:
        call, dial = self._call, Dial()
        editing = len(call.body) if prefill or outbound.needs_editing(call, index) else 0
        request = await in_a_thread_if_large(editing, partial(outbound.build, call, index, prefill))
        try:
            async with asyncio.timeout(None) as scope:
                run.watch(scope)
                async with self._services.client.send(request, dial, self._fresh) as answer:
                    if accepted and answer.status < 300:
                        accepted()
                    self._choose_relay(run, answer)
                    cut = await answer.pump(self._services.feed_of(run.relay, self.record))
        except UpstreamError as error:
            run.record.phase = Phase.WAITING if dial.transport else Phase.CONNECTING
            return error.failure
        except TimeoutError:
            cut = run.stall
        return run.relay.end(cut)

    def _choose_relay(self, run: Run, answer: Answer) -> None:
        run.answer, run.record.status = answer, answer.status
        answer.headers["Unbroken-Upstream"] = run.record.upstream
        answer.headers["Unbroken-Attempts"] = str(len(self.record.attempts))
        dialect = self._call.dialect
        if self._relay and dialect and answer.status == 200 and dialect.wire.carries(answer.content_type):
            self._relay.accept(answer)
            return
        mark = self._call.route.mark(self._plan.current)
        run.relay = WholeRelay(
            self._call, run, answer, self._outlet, self._limits, self._held, self._relay, mark
        )

    def _sign_whole_answer(self, run: Run) -> None:
        mark = self._call.route.mark(self._plan.current)
        if mark and isinstance(run.relay, WholeRelay):
            ids = run.relay.sign()
            for stored_id in ids if self._call.facts.stored else ():
                self._services.aliases.remember(stored_id, Alias(stored_id, mark))

    def _decide(self, run: Run, failure: Failure) -> Reason | None:
        attempt, plan, relay = run.record, self._plan, self._relay
        attempt.cause, attempt.code, attempt.transient = failure.cause, failure.code, failure.transient
        attempt.phase = attempt.phase or run.relay.phase
        attempt.retry_after = failure.retry_after if failure.transient or failure.renews else None
        produced = bool(relay and relay.stream.produced) or attempt.phase is Phase.BODY
        whole = run.relay if isinstance(run.relay, WholeRelay) else None
        # An upstream that we brought in ourselves must not hide what went wrong in the first place.
        secondary = not failure.transient and (plan.on_fallback or attempt.continuation)
        self._ending.note(Setback(failure, attempt, whole, first=not plan.on_fallback), secondary)
        self._fresh |= failure.cause is Cause.STALE_CONNECTION

        sealed = relay.stream.sealed if relay else 0
        reason = plan.after(
            failure, self._exposure(), produced, sealed, self._clock(), partial(self._draw, failure)
        )
        attempt.retried = reason is None
        if produced and attempt.retried and self._exposure() is not Exposure.TEXT:
            attempt.discarded = attempt.bytes
        if relay and attempt.retried:
            relay.pacer.retrying = True
        return reason

    def _draw(self, failure: Failure, index: int) -> bool:
        caller = self._caller if failure.verdict is Verdict.RATE_LIMITED else ""
        return self._services.health.allowance(self._target(index), caller).draw(self._clock())

    @cached_property
    def _caller(self) -> str:
        return caller_of(self._call.headers, self._call.query)

    def _exposure(self) -> Exposure:
        if self.run and isinstance(self.run.relay, WholeRelay) and self.run.relay.live:
            return Exposure.COMMITTED
        return self._relay.stream.exposure if self._relay else Exposure.NOTHING

    def _delivered_whole(self) -> bool:
        return bool(self._relay and self._relay.delivered_whole)

    def _client_left(self) -> None:
        if self.record.outcome is None and self._delivered_whole():
            self._ending.note_success()  # SDKs hang up at the terminal event
        self.record.outcome = self.record.outcome or Outcome.CLIENT_LEFT

    def _target(self, index: int) -> Target:
        route = self._call.route
        upstream = route.upstreams[index]
        return Target(route.label, upstream.name, upstream.model or self._call.facts.model)

    def _breaker(self, index: int) -> Breaker | None:
        policy = self._call.policy.breaker
        return self._services.health.breaker(self._target(index), policy) if policy else None

    def _open_until(self, index: int) -> float:
        breaker = self._breaker(index)
        return breaker.open_until if breaker else 0.0

    def _enter(self, stage: Stage) -> None:
        stages = self.record.stages
        if stages and stages[-1][1] is stage:
            return
        if len(stages) == _MOST_STAGES:
            del stages[_MOST_STAGES // 2]
        stages.append((round(self._clock() - self._started, 3), stage))
        self._services.tell(lambda observer: observer.advanced(self.record))
