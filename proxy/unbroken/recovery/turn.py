"""One client request, from its first attempt to one whole answer or one loud failure."""

import math
from functools import partial

from unbroken.recovery import messages as m
from unbroken.recovery.attempt import NOT_A_STREAM, Attempt
from unbroken.recovery.blame import Blame
from unbroken.recovery.delivery import Delivery, Sent
from unbroken.recovery.events import TERMINAL
from unbroken.recovery.failures import Cause, Failure, Phase, Reason, Verdict
from unbroken.recovery.hedge import Hedge
from unbroken.recovery.holding import Holding
from unbroken.recovery.plan import CLOCK_STEP, Plan
from unbroken.recovery.report import AttemptRecord, Outcome, Report, Stage
from unbroken.recovery.roles import Prefill
from unbroken.recovery.rule import Exposure
from unbroken.recovery.setting import Setting
from unbroken.recovery.timers import Situation
from unbroken.recovery.verdicts import reconsider

_SECOND_LOOK = 0.01


class Turn:
    """Tell it what happens through `handle` and `feed`, and carry out the `commands` that gather.

    It writes its report as it goes, and decides nothing by it.
    """

    __slots__ = (
        "_attempts", "_behind_since", "_blame", "_client", "_fresh", "_health", "_hedge", "_holding",
        "_labels", "_overdue", "_plan", "_report", "_setting", "_started", "_survived", "_waiting_since",
        "_wake_at", "attempt", "commands", "over",
    )  # fmt: skip

    def __init__(self, setting: Setting, report: Report, now: float) -> None:
        self.commands: list[m.Command] = []
        self.attempt: Attempt | None = None
        """The one whose answer the client is getting. None between attempts."""
        self.over = False
        self._setting = setting
        self._health = setting.health
        self._report = report
        self._plan = Plan(setting.policy, setting.candidates, setting.side_effects, setting.random)
        self._client = Delivery(setting, self.commands, now)
        self._holding = Holding(setting, self._client)
        self._blame = Blame(setting, self._client)
        self._hedge: Hedge | None = None
        self._started = now
        self._attempts = self._labels = 0
        self._wake_at = math.inf
        self._waiting_since: float | None = None
        self._behind_since: float | None = None
        self._overdue = self._survived = False
        self._fresh = setting.side_effects  # a pooled connection's failure would not prove anything

    def handle(self, news: m.News, now: float) -> None:
        attempt = self.attempt
        match news:
            case _ if self.over:
                pass
            case m.Answered(number) | m.Unanswered(number) | m.Ended(number) if (
                not attempt or attempt.number != number
            ):
                self._race(number, news, now)
            case m.Answered() if attempt:
                self._answered(attempt, news, now)
            case m.Unanswered(_, failure, connected) if attempt:
                attempt.record.phase = Phase.WAITING if connected else Phase.CONNECTING
                self._failed(attempt, failure, now)
            case m.Ended(_, cut) if attempt:
                self._ended(attempt, cut, now)
            case m.Started():
                self._look(self._started)
            case m.Woke():
                self._look(now)
            case m.Slept(seconds):
                self._client.pacer.excuse(seconds)
                self._plan.slept(seconds)
                if self._waiting_since is not None:
                    self._waiting_since += seconds
                for running in filter(None, (attempt, self._hedge.attempt if self._hedge else None)):
                    running.slept(seconds, now)
            case m.ClientFellBehind():
                self._behind_since = now
            case m.ClientCaughtUp():
                if attempt and self._behind_since is not None:
                    attempt.watchdog.excuse(now - self._behind_since, now)
                self._behind_since = None
            case m.ClientLeft() | m.Interrupted() if attempt and attempt.delivered_whole:
                self._succeed(attempt, now)  # SDKs hang up at the terminal event
            case m.ClientLeft():
                self._close(Outcome.CLIENT_LEFT, now)
            case m.Interrupted(reason):
                self._blame.shown = None
                self._give_up(reason, now)

    def feed(self, number: int, data: bytes, now: float) -> bytes:
        """Take bytes of an attempt's body. If sending some on is all there is to do, they are returned."""
        attempt = self.attempt
        if attempt is None or attempt.number != number:
            self._race(number, data, now)
            return b""
        out, stream = attempt.feed(data, now), attempt.stream
        if stream is not None:
            if attempt.watchdog.last_output == now:
                if self._hedge is not None and attempt.has_output:
                    self._drop_hedge(now)
                elif stream.latest != self._labels or stream.over:
                    pass
                elif not out and self._holding.fits(stream):
                    return b""
                elif out and not (self._holding.share.size or stream.gate.held_bytes):
                    pacer = self._client.pacer
                    pacer.last_sent = pacer.last_content = now
                    return out
            self._took_events(attempt, out, now)
        elif attempt.whole and not attempt.over:
            self._holding.take_part(attempt, attempt.whole, data, out, now)
        if attempt.over:
            self._ended(attempt, None, now)
        return b""

    @property
    def concluding(self) -> bool:
        """Whether a client could tell from the bytes so far that the answer is over."""
        attempt = self.attempt
        return self.over or bool(attempt and attempt.stream and (attempt.decided or attempt.is_whole))

    def _try_next(self, now: float) -> None:
        """Start an attempt, or sit out backoff and open breakers for as long as `retry.wait` allows."""
        plan, client = self._plan, self._client
        if self._waiting_since is not None:
            plan.wait_left -= max(now - self._waiting_since, CLOCK_STEP)
        self._waiting_since = None
        upstream, wait = plan.choose(client.exposure, now, self._health.open_until)
        if wait <= CLOCK_STEP:
            plan.start(upstream, self._health.admit(self._attempts, upstream))
            candidate, text = plan.candidates[upstream], client.exposure is Exposure.TEXT and client.stream
            prefill = text.prefill(candidate.continues) if text else None
            number, record = self._request(upstream, prefill, now)
            record.probe, record.continuation = plan.probing, prefill is not None
            self._follow(Attempt(number, candidate, prefill, self._setting, record, now), now)
        elif plan.fits(wait) or (self._health.probing(upstream) and plan.wait_left > CLOCK_STEP):
            self._waiting_since, client.pacer.retrying = now, True
            self._enter(Stage.BACKING_OFF, now)
            self.commands.append(m.WatchBreaker(upstream))
            self._wake(now + min(wait, plan.wait_left))
        else:
            self._give_up(Reason.BREAKER, now, retry_after=wait)

    def _request(self, upstream: int, prefill: Prefill | None, now: float) -> tuple[int, AttemptRecord]:
        record = AttemptRecord(self._plan.candidates[upstream].name, round(now - self._started, 3))
        self._report.attempts.append(record)
        self.commands.append(m.Request(self._attempts, upstream, prefill, self._fresh or bool(self.attempt)))
        self._attempts += 1
        return self._attempts - 1, record

    def _follow(self, attempt: Attempt, now: float) -> None:
        self.attempt, self._labels = attempt, 0
        if self._setting.policy.tireless_client:  # or a long wait for the network would use up `hold_time`
            self._client.pacer.last_content = now
        self._enter(Stage.WAITING, now)
        self._wake(now + attempt.watchdog.shortest)

    def _answered(self, attempt: Attempt, answer: m.Answered, now: float) -> None:
        answer.headers.update(
            {"Unbroken-Upstream": attempt.candidate.name, "Unbroken-Attempts": str(self._attempts)}
        )
        if answer.status < 300:
            self._health.accept(attempt.number)
        self._holding.take_head(attempt, attempt.begin(answer, self._client.sent is not Sent.NOTHING, now))
        if answer.status == 200 and not self._setting.api.known:
            self._report.note_relayed(answer.headers.get("Content-Type", ""))
        if attempt.over:
            self._ended(attempt, None, now)

    def _took_events(self, attempt: Attempt, out: bytes, now: float) -> None:
        stream = attempt.stream
        assert stream is not None
        changed, self._labels = stream.latest != self._labels, stream.latest
        if changed or out or not self._labels:
            self._client.expect_events(attempt)
            attempt.note_output(now)
            if stream.latest & TERMINAL:
                self._client.remember_ids(attempt)  # its next turn may come before this body ends
            self._client.send_events(out, now, content=attempt.watchdog.last_output == now)
        self._holding.check_size(attempt, now)
        if changed or self.commands:
            self._enter(attempt.stage, now)

    def _ended(self, attempt: Attempt, cut: Cause | None, now: float) -> None:
        out, failure = attempt.end(cut)
        if (failure is None or failure.passes_as_it_came) and self._client.needs_events_of(attempt):
            failure = NOT_A_STREAM
        if failure is None:
            self._client.remember_ids(attempt)
        self._client.send_events(out, now)
        return self._failed(attempt, failure, now) if failure else self._succeed(attempt, now)

    def _failed(self, attempt: Attempt, failure: Failure, now: float) -> None:
        plan, client, exposure = self._plan, self._client, self._client.exposure
        billed = attempt.produced or failure.verdict is Verdict.UNCERTAIN
        failure = reconsider(failure, self._setting.policy.retry_on, attempt.silence(now))
        exposure = Exposure.PROVIDER_TOOL if failure.after_provider_tool else exposure
        self._stop(attempt, now, failure)
        if self._health.slept_through(failure):
            plan.forgive(exposure, attempt.produced)
        repeated = self._blame.has_seen(failure)
        self._blame.note(attempt, failure, on_fallback=not plan.speaks_for_first(failure))
        self._fresh |= failure.cause is Cause.STALE_CONNECTION
        self._survived |= failure.cause is not Cause.STALE_CONNECTION
        if not (failure.transient and plan.may_start_over(exposure)):
            self._drop_hedge(now)  # it takes over or it ends: between attempts, nobody would hear it
        if hedge := self._hedge:
            plan.note(failure, now)
        elif repeated:
            return self._give_up(Reason.PERMANENT, now)
        elif not plan.mend(failure, exposure, client.sealed, self._setting.drop_thinking):
            may_retry = partial(self._health.may_retry, failure=failure)
            if reason := plan.after(failure, exposure, billed, client.sealed, now, may_retry):
                refused_the_rest = reason is Reason.PERMANENT and attempt.prefill
                return self._give_up(Reason.COMMITTED if refused_the_rest else reason, now)
        attempt.record.retried = client.pacer.retrying = True
        if attempt.produced and exposure is not Exposure.TEXT:
            attempt.record.discarded = attempt.record.bytes
        return self._promote(hedge, now) if hedge else self._try_next(now)

    def _stop(self, attempt: Attempt, now: float, failure: Failure | None = None, ok: bool = False) -> None:
        attempt.record.age = round(now - attempt.started, 3)
        if failure:
            attempt.record.note(failure, attempt.phase)
        self._health.settle(attempt.number, failure, whole=ok)
        self.commands.append(m.Cancel(attempt.number))
        if attempt is self.attempt:
            self.attempt = None

    def _look(self, now: float) -> None:
        """Do what time has brought due, and ask to be woken for the next."""
        self._wake_at = math.inf
        if self.attempt is None:
            self._try_next(now)
        elif self._behind_since is None:
            self._look_for_stall(self.attempt, now)
        if self.over:
            return
        attempt = self.attempt
        self._wake(now + min(self._client.pacer.shortest, attempt.watchdog.shortest if attempt else math.inf))
        if self._behind_since is None and now > self._started:
            retry_possible = attempt is None or bool(self._hedge) or self._situation(attempt).retry_possible
            self._wake(self._holding.check_time(attempt, retry_possible, now))
            if attempt:
                self._enter(attempt.stage, now)

    def _look_for_stall(self, attempt: Attempt, now: float) -> None:
        if attempt.stream:
            attempt.stream.sample()
        situation = self._situation(attempt)
        stall_at, cause = attempt.watchdog.deadline(situation)
        hedge_at = self._hedge_at(attempt, situation)
        # If it was this process that stood still, bytes are waiting to be read. So it takes two looks.
        overdue, self._overdue = self._overdue, min(stall_at, hedge_at) <= now and not self._overdue
        if overdue and stall_at <= now:
            return self._ended(attempt, cause, now)
        if overdue and hedge_at <= now:
            self._start_hedge(now)
        return self._wake(max(min(stall_at, hedge_at), now + _SECOND_LOOK))

    def _situation(self, attempt: Attempt) -> Situation:
        exposure = self._client.exposure
        spent = self._plan.spent(exposure, attempt.produced, self._client.sealed)
        return attempt.situation(retry_possible=not (spent or self._plan.unsafe(exposure)))

    def _wake(self, time: float) -> None:
        if time < self._wake_at:
            self._wake_at = time
            self.commands.append(m.WakeAt(time))

    def _hedge_at(self, attempt: Attempt, situation: Situation) -> float:
        silent = situation.streaming and not (situation.decided or situation.complete)
        if not (silent and self._plan.may_hedge(self._client.exposure, self._client.sealed)):
            return math.inf
        after = self._health.hedge_after(self._plan.current, attempt.phase)
        return attempt.watchdog.last_output + (after or math.inf)

    def _start_hedge(self, now: float) -> None:
        upstream = self._plan.hedge(now, self._health.open_until, self._health.may_hedge)
        if upstream is not None:
            self._health.admit(self._attempts, upstream)
            number, record = self._request(upstream, None, now)
            self._hedge, record.hedge = Hedge(number, upstream, self._setting, record, now), True

    def _race(self, number: int, news: m.Answered | m.Unanswered | bytes | m.Ended, now: float) -> None:
        hedge, original = self._hedge, self.attempt
        if hedge is None or original is None or hedge.attempt.number != number:
            return  # it has been cancelled
        hedge.hear(news, now)
        if hedge.failure or not self._plan.may_start_over(self._client.exposure):  # a hold may have ended
            self._drop_hedge(now)
        elif hedge.beats(original):
            original.lose()
            self._stop(original, now)
            self._survived = True
            self._promote(hedge, now)

    def _drop_hedge(self, now: float) -> None:
        if hedge := self._hedge:
            self._hedge = None
            hedge.share.resize(0)
            if not hedge.failure:
                hedge.attempt.lose()
            self._stop(hedge.attempt, now, hedge.failure)
            self._plan.drop_hedge(hedge.upstream, hedge.failure, hedge.attempt.produced, now)

    def _promote(self, hedge: Hedge, now: float) -> None:
        self._hedge, self._plan.current = None, hedge.upstream
        hedge.share.resize(0)
        self._follow(hedge.afresh(now), now)
        for news in hedge.heard:
            if isinstance(news, bytes):
                self._client.send_events(self.feed(hedge.attempt.number, news, now), now)
            else:
                self.handle(news, now)

    def _succeed(self, attempt: Attempt, now: float) -> None:
        self._stop(attempt, now, ok=True)
        self._report.upstream, self._report.usage = attempt.candidate.name, attempt.usage
        self._close(Outcome.RECOVERED if self._survived else Outcome.OK, now)
        self._client.finish(attempt, success=True)

    def _give_up(self, reason: Reason, now: float, retry_after: float = 0.0) -> None:
        shown, self._report.reason = self._blame.shown, reason
        if flawed := self._blame.flawed_answer:
            self._report.usage = flawed.usage
            self._client.take_after_all(flawed, self._attempts, now)
            self._close(Outcome.PROVIDER_ERROR, now)
            return self._client.finish(flawed, success=False)
        self._report.refusal = shown.failure.verdict if shown and shown.failure.is_refusal else None
        self._close(Outcome.PROVIDER_ERROR if self._report.refusal else Outcome.FAILED, now)
        return self._blame.tell(reason, self._attempts, self._holding.lifted_at, retry_after, now)

    def _close(self, outcome: Outcome, now: float) -> None:
        self._drop_hedge(now)
        if self.attempt:
            self._stop(self.attempt, now)
        self._holding.share.resize(0)
        report, self.over = self._report, True
        report.outcome, report.hold_lifted = outcome, self._holding.lifted_at
        if stream := self._client.stream:
            report.sealed, report.retracted = stream.splicer.sealed, stream.splicer.retracted
            report.note_unknown(stream.committed_by)
            report.usage = report.usage or stream.reader.usage

    def _enter(self, stage: Stage, now: float) -> None:
        if self._report.enter(stage, round(now - self._started, 3)):
            self.commands.append(m.Announce())
