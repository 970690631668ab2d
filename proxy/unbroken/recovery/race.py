"""Starts a rival beside a silent attempt. The silent one, the leader, goes on until the rival has won."""

import math

from unbroken.recovery.attempt import Attempt
from unbroken.recovery.attempts import Attempts
from unbroken.recovery.context import TurnContext
from unbroken.recovery.decision import GiveUp, Retry
from unbroken.recovery.delivery import Delivery
from unbroken.recovery.events import TOOL
from unbroken.recovery.failures import Cause, Failure, Reason
from unbroken.recovery.planner import Planner
from unbroken.recovery.rival import Heard, Rival
from unbroken.recovery.rule import RULE, Remedy

_PRESUMED = Failure(Cause.SILENCE)
FALLBACKS_SILENCE = 4.0
"""After this much of it the client's own upstream is asked too, and again at doubling pauses."""
_LONGEST_PAUSE = 30.0


def _is_a_guess(leader: Attempt, now: float) -> bool:
    """Whether no timer, and no time that the user has set, says that it has stalled."""
    return leader.candidate.timeouts.hedge == "auto" and leader.stall()[0] > now


class Race:
    """A timer starts rivals for as long as `decide` allows. A hedge is one rival that starts earlier."""

    __slots__ = (
        "_attempts",
        "_client",
        "_context",
        "_hedged",
        "_planner",
        "_primary_not_before",
        "_primary_pause",
        "on",
        "rival",
        "stall",
    )

    def __init__(
        self,
        context: TurnContext,
        planner: Planner,
        attempts: Attempts,
        client: Delivery,
    ) -> None:
        self.on = False
        """Whether a rival has been started since the leader's last output."""
        self.rival: Rival | None = None
        self.stall: Failure | None = None
        """Set once one of the leader's timers has fired."""
        self._context = context
        self._planner = planner
        self._attempts = attempts
        self._client = client
        self._hedged = False
        self._primary_not_before, self._primary_pause = -math.inf, FALLBACKS_SILENCE

    def prospect(self, leader: Attempt, now: float) -> Retry | None:
        """The retry that would follow if the leader were stalled."""
        decision = self._planner.suppose(self._client.exposure, now, (leader, self.stall or _PRESUMED))
        return decision if isinstance(decision, Retry) else None

    def due_at(self, leader: Attempt) -> float:
        """When `act` next has something to do, if nothing comes until then."""
        if self.rival is None:
            return min(leader.stall()[0], self._hedge_at(leader), self._primary_at(leader))
        beside = self.rival.attempt
        beside.sample()
        return min(beside.last_limit()[0], max(leader.stall()[0], beside.stall()[0]))

    def act(self, leader: Attempt, now: float) -> float:
        """Start a rival, or replace one that has stalled too. Returns when to try again, if at all."""
        stalls_at, cause = leader.stall()
        self.stall = Failure(cause) if stalls_at <= now else None
        if self.rival and (limit := self.rival.attempt.last_limit())[0] <= now:
            self._fail_rival(self.rival, self.rival.attempt.end(limit[1])[1] or Failure(limit[1]), now)
        if self.stall is None:
            return (
                self._ask_primary(leader, now)
                if self._primary_at(leader) <= now
                else self._hedge(leader, now)
            )
        failing = [(leader, self.stall)]
        if self.rival:
            failing.append((self.rival.attempt, Failure(self.rival.attempt.stall()[1])))
        retry = self._planner.suppose(self._client.exposure, now, *failing)
        if not isinstance(retry, Retry):
            return math.inf
        primary_at = math.inf if self.rival else self._primary_at(leader)
        if retry.upstream == leader.order.upstream and primary_at < math.inf:
            # A second attempt at the same fallback would leave no room to ask the client's own upstream.
            return primary_at if primary_at > now else self._ask_primary(leader, now)
        if not retry.is_due(now):
            self._attempts.wait_for(retry)
            return retry.at
        if self.rival:
            self._fail_rival(self.rival, failing[-1][1], now)
        return self._start(retry, now)

    def hear(self, number: int, news: Heard, leader: Attempt, now: float) -> Rival | None:
        """Take news of an attempt that is not the leader. Returns the rival once it has won."""
        rival = self.rival
        if rival is None or rival.attempt.number != number:
            return None  # it has been cancelled
        rival.hear(news, now)
        if rival.outgrown and self.stall and self.rival_fits:
            return rival  # it is writing, and the leader has been silent past its timer
        if rival.failure:
            self._fail_rival(rival, rival.failure, now)
        elif not self.rival_fits or self._may_lack_a_call(rival, leader, now):
            self.end(now)
        elif rival.beats(leader) and not self._must_finish_first(rival, leader, now):
            return rival
        return None

    @property
    def beside(self) -> Attempt | None:
        return self.rival.attempt if self.rival else None

    @property
    def rival_fits(self) -> bool:
        """Whether its remedy is still the right one. A hold may have ended since it started."""
        return self.rival is not None and self.rival.attempt.order.remedy is RULE[self._client.exposure]

    def rival_may_follow(self, now: float) -> bool:
        """After the leader's failure. One that has no answer yet must not delay an error beyond the wait."""
        assert self.rival is not None
        next_step = self._planner.next(self._client.exposure, now)
        return self.rival_fits and (bool(self.rival.attempt.status) or next_step != GiveUp(Reason.WAIT))

    def hand_over(self) -> None:
        """The rival is to be the leader."""
        assert self.rival is not None
        self.rival.share.resize(0)
        self.on, self.rival, self.stall = False, None, None

    def end(self, now: float) -> None:
        """The leader has advanced or ended, and no rival follows it."""
        if rival := self.rival:
            rival.attempt.lose()
            if rival.attempt.produced:  # it is billed, so it spends what a stall would
                self._planner.note_rival(rival.attempt, _PRESUMED, now)
            self._drop(rival, None, now)
        self._planner.end_silence()
        self.on, self.stall = False, None

    def _must_finish_first(self, rival: Rival, leader: Attempt, now: float) -> bool:
        """A learned hedge is only our guess. It could yet fail, and the leader may be slow but healthy."""
        same_answer = rival.attempt.order.remedy is Remedy.REATTACH
        if rival.is_finished or same_answer or self._planner.stands_in(leader):
            return False
        return _is_a_guess(leader, now)

    def _may_lack_a_call(self, rival: Rival, leader: Attempt, now: float) -> bool:
        """A rewrite that only rounds the text off ends sooner than a call that the leader writes unseen."""
        prefill, stream = rival.attempt.order.prefill, rival.attempt.stream
        if not (prefill and stream and rival.is_finished and leader.candidate.hides_calls):
            return False
        return not stream.seen & TOOL and _is_a_guess(leader, now)

    def _primary_at(self, leader: Attempt) -> float:
        if not self._planner.stands_in(leader) or leader.situation().is_settled:
            return math.inf
        return max(leader.watchdog.last_output + FALLBACKS_SILENCE, self._primary_not_before)

    def _ask_primary(self, leader: Attempt, now: float) -> float:
        """A silent fallback must not keep the client from the retries that it would make directly."""
        retry = self._planner.suppose(self._client.exposure, now, (leader, _PRESUMED), at_primary=True)
        if isinstance(retry, Retry) and retry.is_due(now):
            self._primary_pause = min(2 * self._primary_pause, _LONGEST_PAUSE)
            self._primary_not_before = now + self._primary_pause
            return self._start(retry, now)
        self._primary_not_before = retry.at if isinstance(retry, Retry) else math.inf
        return self._primary_not_before

    def _hedge_at(self, leader: Attempt) -> float:
        situation = leader.situation()
        learned = leader.candidate.timeouts.hedge == "auto"
        if self._hedged or not situation.can_stall or (learned and situation.reading_the_prompt):
            return math.inf
        after = self._context.health.hedge_after(leader.order.upstream, leader.phase)
        return leader.watchdog.last_output + (after or math.inf)

    def _hedge(self, leader: Attempt, now: float) -> float:
        retry = self.prospect(leader, now) if self._hedge_at(leader) <= now else None
        if retry is None:
            return math.inf
        self._hedged = True
        if retry.is_due(now) and self._context.health.take_hedge(leader.order.upstream):
            return self._start(retry, now)
        return math.inf

    def _start(self, retry: Retry, now: float) -> float:
        order, record = self._attempts.start(retry, now, beside=True)
        self.on, self.rival = True, Rival(order, self._context, record, now)
        self._client.pacer.note_retry()
        return math.inf

    def _fail_rival(self, rival: Rival, failure: Failure, now: float) -> None:
        self._drop(rival, self._planner.note_rival(rival.attempt, failure, now), now)
        rival.attempt.note_wasted()
        if self.stall is None:
            self.end(now)

    def _drop(self, rival: Rival, failure: Failure | None, now: float) -> None:
        self.rival = None
        rival.share.resize(0)
        self._attempts.stop(rival.attempt, now, failure)
