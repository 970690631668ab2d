"""One client request, from its first attempt to one whole answer or one loud failure."""

import math
from functools import partial

from unbroken.recovery import messages as m
from unbroken.recovery.attempt import NOT_A_STREAM, Attempt
from unbroken.recovery.attempts import Attempts
from unbroken.recovery.context import TurnContext
from unbroken.recovery.decision import GiveUp, Retry
from unbroken.recovery.delivery import Delivery, Sent
from unbroken.recovery.error_choice import ErrorChoice
from unbroken.recovery.events import ANSWER, METADATA, TERMINAL
from unbroken.recovery.failures import Cause, Failure, Reason
from unbroken.recovery.holding import Holding
from unbroken.recovery.planner import Planner
from unbroken.recovery.race import FALLBACKS_SILENCE, Race
from unbroken.recovery.report import Outcome, Report, Stage
from unbroken.recovery.rival import Heard, Replay, Rival
from unbroken.recovery.rule import Exposure, Remedy, Trouble

_SECOND_LOOK = 0.01
_UNSEEN = -1
"""In place of the latest labels, it keeps the next event off the short cut, so that it can be echoed."""
_ONLY_OUR_LIMITS = (Reason.COMMITTED, Reason.SOCKET_STATE)


class Turn:
    """Tell it what happens through `handle` and `feed`, and carry out the `commands` that gather."""

    __slots__ = (
        "_attempts", "_behind_since", "_client", "_context", "_errors", "_expendable", "_holding", "_labels",
        "_overdue", "_planner", "_race", "_replay", "_report", "_started", "_wake_at", "attempt", "commands",
        "over",
    )  # fmt: skip

    def __init__(self, context: TurnContext, report: Report, now: float) -> None:
        self.commands: list[m.Command] = []
        self.attempt: Attempt | None = None
        """The leader: the one whose answer the client is getting. None between attempts."""
        self.over = False
        self._context = context
        self._report = report
        self._planner = Planner(context)
        self._client = Delivery(context, self.commands, now)
        self._attempts = Attempts(context, self._planner, self._client, report, self.commands, now)
        self._race = Race(context, self._planner, self._attempts, self._client)
        self._holding = Holding(context, self._client)
        self._errors = ErrorChoice(context, self._client)
        self._replay: Replay | None = None
        self._started = now
        self._labels = 0
        self._wake_at = math.inf
        self._behind_since: float | None = None
        self._expendable: bool | None = None
        self._overdue = False

    def handle(self, news: m.News, now: float) -> None:
        match news:
            case _ if self.over:
                pass
            case m.Answered() | m.Unanswered() | m.Ended():
                self._hear(news, now)
            case m.Started():
                self._look(self._started)
            case m.Woke():
                self._look(now)
            case m.Slept(seconds):
                self._slept(seconds, now)
            case m.ClientFellBehind():
                self._behind_since = now
            case m.ClientCaughtUp():
                self._caught_up(now)
            case m.ClientIntervened():
                self._context.repeatable = False
                self._race.end(now)
                self._look(now)
            case m.ClientLeft() | m.Interrupted() if self.attempt and self.attempt.delivered_whole:
                self._succeed(self.attempt, now)  # SDKs hang up at the terminal event
            case m.ClientLeft():
                self._close(Outcome.CLIENT_LEFT, now)
            case m.Interrupted(reason):
                self._give_up(reason, now)

    def feed(self, number: int, data: bytes, now: float) -> bytes:
        """Take bytes of an attempt's body. If sending some on is all there is to do, they are returned."""
        attempt = self.attempt
        if attempt is None or attempt.number != number or self._replay:
            self._hear_rival(number, data, now)
            return b""
        out, stream = attempt.feed(data, now), attempt.stream
        if stream is None:
            self._holding.take_part(attempt, data, out, now)
        elif (
            attempt.watchdog.last_output != now
            or stream.latest != self._labels
            or self._race.on
            or not self._holding.takes_more_of_the_same(stream, out, now)
        ):
            self._took_events(attempt, out, now)
        else:
            return out
        if attempt.over:
            self._ended(attempt, None, now)
        return b""

    @property
    def concluding(self) -> bool:
        """Whether a client could tell from the bytes so far that the answer is over."""
        attempt = self.attempt
        return self.over or bool(attempt and attempt.stream and (attempt.decided or attempt.is_whole))

    @property
    def rival(self) -> Attempt | None:
        return self._race.beside

    @property
    def next_try(self) -> float:
        """When the attempt that it waits to start is due. In the past if there is none."""
        return self._attempts.next_try

    def is_stalled(self, now: float) -> bool:
        return bool(self.attempt and self._behind_since is None and self.attempt.stall()[0] <= now)

    def _hear(self, news: m.Answered | m.Unanswered | m.Ended, now: float) -> None:
        attempt = self.attempt
        if attempt is None or attempt.number != news.attempt or self._replay:
            self._hear_rival(news.attempt, news, now)
        elif isinstance(news, m.Answered):
            self._answered(attempt, news, now)
        elif isinstance(news, m.Unanswered):
            self._failed(attempt, attempt.note_unanswered(news), now)
        else:
            self._ended(attempt, news.cut, now)

    def _hear_rival(self, number: int, news: Heard, now: float) -> None:
        leader, race = self.attempt, self._race
        if leader and leader.number == number and self._replay:
            self._replay.add(news)
        if leader is None or race.rival is None:
            return
        if winner := race.hear(number, news, leader, now):
            if race.stall:
                self._note_failure(leader, race.stall, now)
                leader.note_retried(winner.attempt.order.remedy)
            else:  # a hedge has won before any timer called it a stall
                self._planner.note(leader, Failure(Cause.SILENCE), self._client.exposure, now)
                leader.lose()
                self._attempts.stop(leader, now)
            self._promote(winner, now)
        elif race.rival is None:
            self._wake(now)

    def _slept(self, seconds: float, now: float) -> None:
        self._client.pacer.excuse(seconds)
        self._planner.slept(seconds)
        for running in filter(None, (self.attempt, self._race.beside)):
            running.slept(seconds, now)

    def _caught_up(self, now: float) -> None:
        if self._behind_since is not None:
            for paused in filter(None, (self.attempt, self._race.beside)):
                paused.watchdog.excuse(now - self._behind_since, now)
        self._behind_since = None

    def _answered(self, attempt: Attempt, answer: m.Answered, now: float) -> None:
        answer.headers.update(
            {"Unbroken-Upstream": attempt.candidate.name, "Unbroken-Attempts": str(len(self._attempts))}
        )
        self._holding.take_head(attempt, attempt.begin(answer, self._client.sent is not Sent.NOTHING, now))
        if answer.status == 200 and not self._context.api.known:
            self._report.note_relayed(answer.headers.get("Content-Type", ""))
        if attempt.over:
            self._ended(attempt, None, now)
        else:
            self._wake_to_echo(attempt, now)

    def _took_events(self, attempt: Attempt, out: bytes, now: float) -> None:
        stream, advanced = attempt.stream, attempt.watchdog.last_output == now
        assert stream is not None
        if self._race.on and advanced and attempt.has_output:
            self._race.end(now)
        changed, self._labels = stream.latest != self._labels, stream.latest
        if changed or out or not self._labels:
            self._client.expect_events(attempt)
            attempt.note_output(now)
            if self._context.over_socket and not stream.over:
                out += stream.open_envelope()  # the client needs the response's id to steer or interrupt it
            if stream.latest & TERMINAL:
                self._client.remember_ids(attempt)  # its next turn may come before this body ends
            self._client.send_events(out, now, content=advanced)
        self._holding.check_size(attempt, now)
        if changed or self.commands:
            self._enter(attempt.stage, now)
        if not out or stream.gate.held_bytes:
            self._wake_to_echo(attempt, now)

    def _wake_to_echo(self, attempt: Attempt, now: float) -> None:
        """Its next bytes may take the short cut in `feed`, which wakes nobody, so they are counted in."""
        if attempt.expects_events or self._holding.holds_the_head_of_a_message(attempt):
            pacer = self._client.pacer
            self._wake(max(pacer.echo_at(provider_heard=math.inf), now + pacer.echo_delay))

    def _ended(self, attempt: Attempt, cut: Cause | None, now: float) -> None:
        out, failure = attempt.end(cut)
        if (failure is None or failure.passes_as_it_came) and self._client.needs_events_of(attempt):
            failure = NOT_A_STREAM
        work = self._context.slow_repair(failure, attempt.order.upstream) if failure else attempt.slow_marking
        if work is None or self.rival:  # one that won meanwhile would write ahead of the waiting commands
            return self._conclude(attempt, out, failure, now)
        self._replay = Replay(attempt)  # it has ended, so its further news is never heard
        return self.commands.append(m.Later(partial(self._conclude, attempt, out, failure), first=work))

    def _conclude(self, attempt: Attempt, out: bytes, failure: Failure | None, now: float) -> None:
        if attempt is not self.attempt:
            return None
        if failure is None:
            self._client.remember_ids(attempt)
        self._client.send_events(out, now)
        return self._failed(attempt, failure, now) if failure else self._succeed(attempt, now)

    def _failed(self, attempt: Attempt, failure: Failure, now: float) -> None:
        trouble, rival = self._note_failure(attempt, failure, now), self._race.rival
        if failure.timed_out and self._errors.flawed_answer:
            return self._give_up(Reason.PERMANENT, now)  # directly, the client would have it by now
        if rival and trouble is not Trouble.FINAL and self._race.rival_may_follow(now):
            attempt.note_retried(rival.attempt.order.remedy)
            return self._promote(rival, now)
        self._race.end(now)
        return self._try_next(now, attempt)

    def _note_failure(self, attempt: Attempt, failure: Failure, now: float) -> Trouble:
        setback, applies_to_primary = self._planner.note(attempt, failure, self._client.exposure, now)
        self._attempts.stop(attempt, now, setback.failure)
        self._errors.note(attempt, setback, applies_to_primary)
        self._planner.note_flawed_answer(self._errors.flawed_answer is not None)
        self.attempt = None
        return setback.trouble

    def _try_next(self, now: float, failed: Attempt | None = None) -> None:
        """Start the next attempt if it is due, and else wait for it or give up."""
        decision = self._planner.next(self._exposure_after(failed), now)
        if failed and self._is_left_to_http(decision):
            self._close(Outcome.MOVED, now)
            return self.commands.append(m.Abort())
        if isinstance(decision, GiveUp):
            return self._give_up(decision.reason, now)
        if failed:
            failed.note_retried(decision.remedy)
            self._client.pacer.note_retry()
        if decision.is_due(now):
            order, record = self._attempts.start(decision, now)
            return self._follow(Attempt(order, self._context, record, now), now)
        self._enter(Stage.BACKING_OFF, now)
        self._attempts.wait_for(decision)
        return self._wake(decision.at)

    def _is_left_to_http(self, decision: Retry | GiveUp) -> bool:
        """Its repeat would end in what it has kept of a cut attempt, so such a cut is mended here."""
        if not (self._context.over_socket and self._context.profile.moves_to_http):
            return False
        if isinstance(decision, GiveUp):
            return decision.reason in _ONLY_OUR_LIMITS
        delivered = self._client.stream.splicer.delivered if self._client.stream else 0
        return len(self._attempts) == 1 and not delivered & (ANSWER | METADATA)

    def _exposure_after(self, failed: Attempt | None) -> Exposure:
        return Exposure.PROVIDER_TOOL if failed and failed.ran_a_tool else self._client.exposure

    def _follow(self, attempt: Attempt, now: float) -> None:
        self.attempt, self._labels, self._expendable, self._replay = attempt, 0, None, None
        self._client.pacer.restart_hold(now)
        self._enter(Stage.WAITING, now)
        self._wake(self._spare_due_at)
        self._wake(
            now + min(attempt.watchdog.shortest, FALLBACKS_SILENCE if attempt.is_substitute else math.inf)
        )

    def _promote(self, rival: Rival, now: float) -> None:
        self._race.hand_over()
        replay, attempt = Replay(rival.attempt, rival.heard), rival.afresh(now)
        self._follow(attempt, now)
        self._hear_again(attempt, replay, now)

    def _hear_again(self, attempt: Attempt, replay: Replay, now: float) -> None:
        self._replay = None
        for news in replay.take_slice():
            if isinstance(news, bytes):
                self._client.send_events(self.feed(attempt.number, news, now), now)
            else:
                self.handle(news, now)
        if replay.waiting and self.attempt is attempt and not self._replay:
            self._replay = replay
            self.commands.append(m.Later(partial(self._hear_again, attempt, replay), replay.size))

    def _look(self, now: float) -> None:
        """Do what time has brought due, and ask to be woken for the next."""
        self._wake_at = math.inf
        if self.attempt is None:
            self._try_next(now)
        elif self._behind_since is None:
            self._look_at_timers(self.attempt, now)
        if self.over:
            return
        attempt = self.attempt
        self._wake(now + min(self._client.pacer.shortest, attempt.watchdog.shortest if attempt else math.inf))
        if self._behind_since is None and now > self._started:
            self._look_after_client(attempt, now)

    def _look_at_timers(self, attempt: Attempt, now: float) -> None:
        attempt.sample()
        ends_at, cause = attempt.last_limit(has_spare=self._errors.flawed_answer is not None)
        ends_at, cause = min((ends_at, cause), (self._spare_due_at, Cause.SILENCE))
        race_at = self._race.due_at(attempt)
        # If it was this process that stood still, bytes are waiting to be read. So it takes two looks.
        overdue, self._overdue = self._overdue, min(ends_at, race_at) <= now and not self._overdue
        if overdue and ends_at <= now:
            return self._ended(attempt, cause, now)
        if overdue and race_at <= now:
            race_at = self._race.act(attempt, now)
        return self._wake(max(min(ends_at, race_at), now + _SECOND_LOOK))

    @property
    def _spare_due_at(self) -> float:
        """When a flawed answer must leave, or the client would time out on what it has directly."""
        has_head = self._client.sent is not Sent.NOTHING
        return self._client.pacer.patience_ends(has_head) if self._errors.flawed_answer else math.inf

    def _look_after_client(self, attempt: Attempt | None, now: float) -> None:
        if attempt is None:
            return self._wake(self._holding.check_time(None, None, True, False, now))
        retry = self._race.prospect(attempt, now)
        possible = bool(self.rival or (retry and not attempt.is_left_to_itself))
        can_help = possible and now < attempt.stall()[0] + self._context.wait  # a lasting stall is an outage
        self._wake(self._holding.check_time(attempt, self.rival, can_help, self._race.on, now))
        self._enter(attempt.stage, now)
        self._labels = _UNSEEN
        expendable = retry is not None and retry.remedy is not Remedy.CONTINUE
        if expendable is not self._expendable:
            self._expendable = expendable
            self.commands.append(m.SetExpendable(attempt.number, expendable))
        return None

    def _wake(self, time: float) -> None:
        if time < self._wake_at:
            self._wake_at = time
            self.commands.append(m.WakeAt(time))

    def _succeed(self, attempt: Attempt, now: float) -> None:
        self._context.health.note_output(attempt.number)
        self._report.upstream, self._report.usage = attempt.candidate.name, attempt.usage
        self._close(Outcome.RECOVERED if self._report.survived(attempt.number) else Outcome.OK, now)
        self._client.finish(attempt, success=True)

    def _give_up(self, reason: Reason, now: float) -> None:
        if self._context.profile.does_without and reason in (Reason.WAIT, Reason.ATTEMPTS):
            reason = Reason.CLIENTS_REMEDY
        self._report.reason = reason
        self._report.wait = self._context.wait if reason is Reason.WAIT else None
        if flawed := self._errors.flawed_answer:
            self._report.usage = flawed.usage
            self._client.take_after_all(flawed, len(self._attempts), now)
            self._close(Outcome.PROVIDER_ERROR, now, answered=True)
            return self._client.finish(flawed, success=False)
        self._report.refusal = self._errors.refusal(reason)
        passed_on = self._report.refusal or reason is Reason.CLIENTS_REMEDY
        self._close(Outcome.PROVIDER_ERROR if passed_on else Outcome.FAILED, now)
        return self._errors.tell(reason, len(self._attempts), self._holding.lifted_at, now)

    def _close(self, outcome: Outcome, now: float, answered: bool = False) -> None:
        report, self.over = self._report, True
        self._race.end(now)
        if self.attempt:
            self._attempts.stop(self.attempt, now)
            self.attempt = None
        self._planner.close(answered or outcome in (Outcome.OK, Outcome.RECOVERED), report.reason)
        self._holding.close()
        report.outcome, report.hold_lifted, report.repair = (
            outcome,
            self._holding.lifted_at,
            self._planner.repair,
        )
        if stream := self._client.stream:
            report.sealed, report.retracted = stream.splicer.sealed, stream.splicer.retracted
            report.note_unknown(stream.committed_by)
            report.usage = report.usage or stream.reader.usage

    def _enter(self, stage: Stage, now: float) -> None:
        if self._report.enter(stage, round(now - self._started, 3)):
            self.commands.append(m.Announce())
