"""What requests share about each upstream: breakers, allowances, usual silences and rests."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import msgspec

from unbroken.config.model import is_loopback
from unbroken.recovery.failures import LOST_CONNECTIONS, Cause, Failure, Phase
from unbroken.recovery.silences import SilenceStats
from unbroken.telemetry.record import Observer, Record
from unbroken.upstreams.breaker import Breaker
from unbroken.upstreams.credentials import credential_at, rest_after
from unbroken.upstreams.outbound import Call
from unbroken.upstreams.places import is_built_in
from unbroken.upstreams.repeats import FailedTurns, RequestRepeats
from unbroken.upstreams.tables import RecentTable
from unbroken.upstreams.vitals import Vitals

SLOWER_THAN_A_REFUSAL = 2.0
_AFTER_SLEEP = 30.0  # for the network to come back, and for dead connections to show
_EVERYONE = None
"""In place of a caller: the way to an upstream, whose failures to connect all callers and models share."""


class Target(NamedTuple):
    route: str
    upstream: str
    model: str


class Health(Observer):
    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.failed_turns = FailedTurns(clock)
        self.answered: set[str] = set()
        """The names of the upstreams that have answered any request."""
        self._vitals: RecentTable[tuple[Target, str | None], Vitals] = RecentTable()
        self._silences: RecentTable[tuple[str, str], SilenceStats] = RecentTable()
        self._rests: RecentTable[tuple[Target, str], float] = RecentTable()
        self.woke_at = -math.inf
        self.on_open: list[Callable[[Target, float], None]] = []
        """Told of each breaker that opens, and for how many seconds."""

    def vitals(self, target: Target, caller: str | None) -> Vitals:
        return self._vitals.obtain(
            (target, caller), lambda: Vitals(self.clock, partial(self._opened, target))
        )

    def rest(self, target: Target, credential: str, seconds: float) -> None:
        self._rests.put((target, credential), self.clock() + seconds)

    def resting(self, target: Target, credential: str) -> bool:
        return self._rests.get((target, credential), -math.inf) > self.clock()

    def silences(self, upstream: str, model: str) -> SilenceStats:
        return self._silences.obtain((upstream, model), SilenceStats)

    def finished(self, record: Record) -> None:
        """Learns from records, so that a journal's can teach the same after a restart."""
        attempt = record.attempts[record.answering] if record.attempts and record.upstream else None
        if attempt and attempt.silences is not None:
            self.silences(attempt.upstream, record.model).learn(attempt.silences)

    def recall(self, record: Record) -> None:
        self.finished(record)
        self.answered.update(attempt.upstream for attempt in record.attempts if attempt.status)
        if any(attempt.hedge for attempt in record.attempts):
            self.silences(record.attempts[0].upstream, record.model).draw()

    def breakers(self) -> Iterator[tuple[Target, Breaker]]:
        """The worst of the callers' for each upstream and model, and the way's unless it is closed."""
        worst: dict[Target, Breaker] = {}
        for (target, caller), vitals in self._vitals.items():
            breaker = vitals.breaker
            if breaker and (caller is not _EVERYONE or breaker.state != "closed"):
                worst[target] = max(worst.get(target, breaker), breaker, key=_severity)
        yield from worst.items()

    def _opened(self, target: Target, seconds: float) -> None:
        for listener in self.on_open:
            listener(target, seconds)


def _severity(breaker: Breaker) -> tuple[bool, float]:
    return breaker.state != "closed", breaker.open_until


class _Place(NamedTuple):
    """One upstream's health, as one request shares it."""

    own: Vitals
    way: Vitals


class _Permit(msgspec.Struct):
    upstream: int
    probes: list[Vitals]
    tried_resting: bool
    started: float
    good: bool = False


class RouteHealth:
    """One request's view of `Health`, by the place of each upstream in its route."""

    def __init__(self, health: Health, call: Call, request: str, caller: str = "") -> None:
        """`caller` is the name of its access token. Without one, its credential stands for the caller."""
        self._health = health
        self._call = call
        self._request = request
        self._caller = caller or credential_at(call, 0)
        self._places: dict[int, _Place] = {}
        self._permits: dict[int, _Permit] = {}
        self._latest_refusal: float | None = None
        self.repeats = RequestRepeats(health.failed_turns, call, self._caller)

    def watch(self, upstream: int, wake: Callable[[], None]) -> None:
        for vitals in self._place(upstream):
            vitals.watchers[wake] = None

    def unwatch(self, wake: Callable[[], None]) -> None:
        for place in self._places.values():
            for vitals in place:
                vitals.watchers.pop(wake, None)

    def resting(self, upstream: int) -> bool:
        chained = len(self._call.route.upstreams) > 1
        return chained and self._health.resting(self._target(upstream), credential_at(self._call, upstream))

    def open_until(self, upstream: int) -> float:
        return max((breaker.open_until for _, breaker in self._breakers(upstream)), default=0.0)

    def allowance_at(self, upstream: int, earliest: float) -> float:
        return self._place(upstream).own.allowance_at(earliest) if self._call.policy.retry.budget else 0.0

    def has_answered(self, upstream: int) -> bool:
        configured = self._call.route.upstreams[upstream]
        return configured.name in self._health.answered or is_built_in(configured.url.host or "")

    def slept_through(self, failure: Failure) -> bool:
        return (
            failure.cause in LOST_CONNECTIONS and self._health.clock() < self._health.woke_at + _AFTER_SLEEP
        )

    def hedge_after(self, upstream: int, phase: Phase) -> float | None:
        chain = self._call.route.upstreams
        if (setting := chain[upstream].timeouts.hedge) != "auto":
            return setting
        # A second request would only slow a lone server on this machine down.
        alone_here = len(chain) == 1 and is_loopback(chain[0].url.host or "")
        return None if alone_here else self._silences(upstream).hedge_after(phase)

    def take_hedge(self, upstream: int) -> bool:
        return self._silences(upstream).draw()

    def admit(self, attempt: int, upstream: int, rationed: bool) -> bool:
        probes = [vitals for vitals, breaker in self._breakers(upstream) if breaker.admit()]
        self._permits[attempt] = _Permit(upstream, probes, self.resting(upstream), self._health.clock())
        if rationed and self._call.policy.retry.budget:
            self._place(upstream).own.draw()
        return bool(probes)

    def note_head(self, attempt: int, status: int) -> None:
        upstream = self._permits[attempt].upstream
        place = self._place(upstream)
        self._health.answered.add(self._call.route.upstreams[upstream].name)
        place.way.note_good()
        if status < 300:
            place.own.note_accepted()

    @property
    def taken_after(self) -> float | None:
        """A retry that is not refused within this time has been taken, though its output may be minutes away.

        None where there is a fallback: no retry waits there, and silence must not bring requests back.
        """
        if self._latest_refusal is None or len(self._call.usable_upstreams()) > 1:
            return None
        return max(SLOWER_THAN_A_REFUSAL, 2 * self._latest_refusal)

    def note_taken(self, attempt: int) -> None:
        if (permit := self._permits.get(attempt)) and not permit.good:
            for vitals in self._place(permit.upstream):
                vitals.note_good()

    def note_output(self, attempt: int) -> None:
        permit = self._permits[attempt]
        if not permit.good:
            permit.good = True
            self._place(permit.upstream).own.note_good()
            if permit.tried_resting:  # a stream from before the refusal proves nothing
                self._rest(permit.upstream, 0.0)

    def settle(self, attempt: int, failure: Failure | None) -> None:
        """What happens after the first output says nothing about the upstream's health."""
        permit = self._permits.pop(attempt)
        place, blamed = self._place(permit.upstream), None
        if failure and not permit.good:
            self._latest_refusal = self._health.clock() - permit.started
        if failure and (seconds := rest_after(failure, self._call.route, permit.upstream)):
            self._rest(permit.upstream, seconds)
        if failure and failure.providers_fault and not (permit.good or self.slept_through(failure)):
            blamed = place.way if failure.cause is Cause.CONNECT else place.own
        if blamed and self._call.policy.breaker:
            blamed.note_bad(self._request, blamed in permit.probes)
        for vitals in permit.probes:
            if vitals is not blamed:
                vitals.release_probe()

    def _place(self, upstream: int) -> _Place:
        """It is looked up once, so that a request from before a reload does not bring its settings back."""
        if upstream not in self._places:
            target, health = self._target(upstream), self._health
            place = _Place(
                health.vitals(target, self._caller), health.vitals(Target(*target[:2], ""), _EVERYONE)
            )
            self._places[upstream] = place
            if policy := self._call.policy.breaker:
                place.own.tune(policy)
                place.way.tune(policy)
        return self._places[upstream]

    def _breakers(self, upstream: int) -> list[tuple[Vitals, Breaker]]:
        place = self._place(upstream) if self._call.policy.breaker else ()
        return [(vitals, vitals.breaker) for vitals in place if vitals.breaker]

    def _rest(self, upstream: int, seconds: float) -> None:
        self._health.rest(self._target(upstream), credential_at(self._call, upstream), seconds)

    def _silences(self, upstream: int) -> SilenceStats:
        return self._health.silences(self._call.route.upstreams[upstream].name, self._call.facts.model)

    def _target(self, index: int) -> Target:
        route = self._call.route
        return Target(
            route.label, route.upstreams[index].name, route.upstreams[index].model or self._call.facts.model
        )
