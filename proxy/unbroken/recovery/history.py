"""A turn's failed attempts, and what they have spent. A history never changes: `after` makes the next."""

import math

import msgspec
from msgspec.structs import replace

from unbroken.recovery.failures import Failure, Reason
from unbroken.recovery.rule import COSTS, Trouble

_RULING_OUT = (Trouble.REFUSAL, Trouble.GATEWAY_CLOCK)
_NOT_THE_UPSTREAMS = (Trouble.STALE_CONNECTION, Trouble.ADVANCE, Trouble.REPAIRED)


class Setback(msgspec.Struct, frozen=True):
    """One failed attempt."""

    upstream: int
    trouble: Trouble
    failure: Failure
    started: float
    ended: float
    produced: bool = False
    """Whether the model had been at work."""
    chance: float = 0.0
    """From 0 to 1, for the jitter of the pause that follows."""
    longest_pause: float = math.inf
    """A longer time that its failure names is not waited out at once."""

    @property
    def age(self) -> float:
        return self.ended - self.started

    @property
    def counts_against_upstream(self) -> bool:
        """If not, the same upstream is asked again at once."""
        return self.trouble not in _NOT_THE_UPSTREAMS


class Spent(msgspec.Struct, frozen=True):
    """A turn's use of its budgets. A client's repeat of the request starts from it."""

    attempts: int = 0
    regenerations: int = 0
    waited: float = 0.0
    """Seconds of outage, up to `waiting_since`."""
    waiting_since: float | None = None
    """The time of the latest failure, if the wait is running."""
    exhausted: Reason | None = None
    """The budget on which an earlier request of this turn was given up."""

    def after(self, setback: Setback) -> "Spent":
        """The wait runs by the clock, from an outage or a named time to an attempt that gets further."""
        cost, since = COSTS[setback.trouble], self.waiting_since
        got_further = cost.attempts
        waited = (
            0.0 if since is None else max((setback.started if got_further else setback.ended) - since, 0.0)
        )
        waiting = cost.wait or setback.failure.retry_after or (since is not None and not got_further)
        return replace(
            self,
            attempts=self.attempts + cost.attempts,
            regenerations=self.regenerations + cost.regenerations,
            waited=self.waited + waited,
            waiting_since=setback.ended if waiting else None,
        )


class Standing(msgspec.Struct, frozen=True):
    """How one upstream has done in this turn, once it has failed."""

    last: Setback
    failures: int = 0
    streak: int = 0
    """Failures in a row that were all before any output, or all after some."""
    stalls: int = 0
    asked_until: float = -math.inf
    """The latest time that the upstream itself has named for a retry."""
    recent: tuple[Setback, ...] = ()
    """The last two failures, the newer first."""
    named_time: float = -math.inf
    """The first time that it has named and that is still to come. Doubling does not pass it."""

    def after(self, setback: Setback) -> "Standing":
        streak = 1 + self.streak * (self.last.produced == setback.produced)
        stalls = self.stalls + setback.failure.timed_out
        hint = setback.failure.retry_after or 0.0
        named = self.named_time if self.named_time > setback.ended else setback.ended + hint
        if setback.longest_pause < math.inf:
            hint = min(hint, setback.longest_pause, named - setback.ended)
        asked_until = max(self.asked_until, setback.ended + hint) if hint else self.asked_until
        recent = setback, *self.recent[:1]
        return Standing(setback, self.failures + 1, streak, stalls, asked_until, recent, named)

    @property
    def ruled_out(self) -> bool:
        return self.last.trouble in _RULING_OUT


class History(msgspec.Struct, frozen=True):
    spent: Spent = Spent()
    last: Setback | None = None
    standings: dict[int, Standing] = {}
    """By the upstream's place in its route."""
    times: dict[Trouble, int] = {}
    has_flawed_answer: bool = False
    """Whether the client can still be given one as it came, which a wait would delay."""

    def after(self, *setbacks: Setback) -> "History":
        history = self
        for setback in setbacks:
            times = history.times | {setback.trouble: history.times.get(setback.trouble, 0) + 1}
            spent, standings = history.spent.after(setback), history._standings_after(setback)
            history = History(spent, setback, standings, times, self.has_flawed_answer)
        return history

    @property
    def repeats_itself(self) -> bool:
        """Whether some trouble has had all the retries that it gets."""
        limits = ((count, COSTS[trouble].most_retries) for trouble, count in self.times.items())
        return any(most is not None and count > most for count, most in limits)

    def after_sleep(self, seconds: float) -> "History":
        """A sleep is no part of the wait."""
        if self.spent.waiting_since is None:
            return self
        return replace(self, spent=replace(self.spent, waiting_since=self.spent.waiting_since + seconds))

    def _standings_after(self, setback: Setback) -> dict[int, Standing]:
        if not setback.counts_against_upstream:
            return self.standings
        before = self.standings.get(setback.upstream) or Standing(setback)
        return self.standings | {setback.upstream: before.after(setback)}
