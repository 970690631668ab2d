"""What all requests share about each upstream: breakers, allowances, habits and rests, in bounded tables."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeVar

from unbroken.config.model import is_loopback
from unbroken.recovery.allowance import Allowance
from unbroken.recovery.failures import LOST_CONNECTIONS, Failure, Phase, Verdict
from unbroken.recovery.habits import Habits
from unbroken.recovery.policy import BreakerPolicy
from unbroken.telemetry.record import Observer, Record
from unbroken.upstreams.breaker import Breaker, Permit, Result
from unbroken.upstreams.credentials import credential_at, rest_after
from unbroken.upstreams.outbound import Call

MOST_ENTRIES = 1024  # models and credentials are the clients' to choose
_AFTER_SLEEP = 30.0  # for the network to come back, and for dead connections to show

K = TypeVar("K")
V = TypeVar("V")


class Target(NamedTuple):
    route: str
    upstream: str
    model: str


class Health(Observer):
    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self._breakers: OrderedDict[Target, Breaker] = OrderedDict()
        self._allowances: OrderedDict[tuple[str, str, str], Allowance] = OrderedDict()
        self._habits: OrderedDict[tuple[str, str], Habits] = OrderedDict()
        self._rests: OrderedDict[tuple[Target, str], float] = OrderedDict()
        self.woke_at = -math.inf
        self.on_open: list[Callable[[Target, float], None]] = []
        """Told of each breaker that opens, and for how many seconds."""

    def breaker(self, target: Target, policy: BreakerPolicy) -> Breaker:
        breaker = _recent(
            self._breakers, target, lambda: Breaker(policy, self.clock, partial(self._opened, target))
        )
        if breaker.policy != policy:
            breaker.retune(policy)
        return breaker

    def rest(self, target: Target, credential: str, seconds: float) -> None:
        self._rests.pop((target, credential), None)
        if seconds:
            _recent(self._rests, (target, credential), lambda: self.clock() + seconds)

    def resting(self, target: Target, credential: str) -> bool:
        return self._rests.get((target, credential), -math.inf) > self.clock()

    def allowance(self, target: Target, caller: str = "") -> Allowance:
        """An upstream's allowance, or with `caller` the one for that credential's rate limits."""
        key = (target.route, target.upstream, caller)
        return _recent(self._allowances, key, lambda: Allowance(self.clock()))

    def habits(self, upstream: str, model: str) -> Habits:
        return _recent(self._habits, (upstream, model), Habits)

    def finished(self, record: Record) -> None:
        """Learns from records, so that a journal's can teach the same after a restart."""
        attempt = record.attempts[record.answering] if record.attempts and record.upstream else None
        if attempt and attempt.silences is not None:
            self.habits(attempt.upstream, record.model).learn(attempt.silences)

    def recall(self, record: Record) -> None:
        self.finished(record)
        if any(attempt.hedge for attempt in record.attempts):
            self.habits(record.attempts[0].upstream, record.model).draw()

    def breakers(self) -> Iterator[tuple[Target, Breaker]]:
        yield from self._breakers.items()

    def _opened(self, target: Target, seconds: float) -> None:
        for listener in self.on_open:
            listener(target, seconds)


class RouteHealth:
    """One request's view of `Health`, by the place of each upstream in its route."""

    def __init__(self, health: Health, call: Call, request: str) -> None:
        self._health = health
        self._call = call
        self._request = request
        self._permits: dict[int, tuple[int, Breaker | None, Permit]] = {}
        self._breakers: dict[int, Breaker] = {}
        self._tried_resting: set[int] = set()

    def breaker(self, upstream: int) -> Breaker | None:
        """It is looked up once, so that a request from before a reload does not bring its settings back."""
        if upstream not in self._breakers and (policy := self._call.policy.breaker):
            self._breakers[upstream] = self._health.breaker(self._target(upstream), policy)
        return self._breakers.get(upstream)

    def resting(self, upstream: int) -> bool:
        chained = len(self._call.route.upstreams) > 1
        return chained and self._health.resting(self._target(upstream), credential_at(self._call, upstream))

    def open_until(self, upstream: int) -> float:
        return breaker.open_until if (breaker := self.breaker(upstream)) else 0.0

    def probing(self, upstream: int) -> bool:
        return (breaker := self.breaker(upstream)) is not None and breaker.state == "half-open"

    def admit(self, attempt: int, upstream: int) -> bool:
        breaker = self.breaker(upstream)
        permit = breaker.admit(self._request) if breaker else Permit(self._request, 0)
        self._permits[attempt] = upstream, breaker, permit
        if self.resting(upstream):
            self._tried_resting.add(attempt)
        return permit.probe

    def accept(self, attempt: int) -> None:
        _, breaker, permit = self._permits[attempt]
        if breaker:
            breaker.accept(permit)

    def settle(self, attempt: int, failure: Failure | None, whole: bool) -> None:
        upstream, breaker, permit = self._permits.pop(attempt)
        target, credential = self._target(upstream), credential_at(self._call, upstream)
        if whole:
            self._health.allowance(target).earn()
            self._health.allowance(target, credential).earn()
            if attempt in self._tried_resting:  # a stream from before the refusal proves nothing
                self._health.rest(target, credential, 0)
        elif failure and (seconds := rest_after(failure, self._call.route, upstream)):
            self._health.rest(target, credential, seconds)
        if breaker:
            at_fault = failure and failure.providers_fault and not self.slept_through(failure)
            breaker.settle(permit, Result.GOOD if whole else Result.BAD if at_fault else Result.NEUTRAL)

    def slept_through(self, failure: Failure) -> bool:
        return (
            failure.cause in LOST_CONNECTIONS and self._health.clock() < self._health.woke_at + _AFTER_SLEEP
        )

    def may_retry(self, upstream: int, failure: Failure) -> bool:
        limited = failure.verdict is Verdict.RATE_LIMITED
        caller = credential_at(self._call, upstream) if limited else ""
        return self._health.allowance(self._target(upstream), caller).draw(self._health.clock())

    def hedge_after(self, upstream: int, phase: Phase) -> float | None:
        chain = self._call.route.upstreams
        if (setting := chain[upstream].timeouts.hedge) != "auto":
            return setting
        # A second request would only slow a lone server on this machine down.
        alone_here = len(chain) == 1 and is_loopback(chain[0].url.host or "")
        return None if alone_here else self._habits(upstream).hedge_after(phase)

    def may_hedge(self, upstream: int) -> bool:
        return self._habits(upstream).draw()

    def _habits(self, upstream: int) -> Habits:
        return self._health.habits(self._call.route.upstreams[upstream].name, self._call.facts.model)

    def _target(self, index: int) -> Target:
        route = self._call.route
        return Target(
            route.label, route.upstreams[index].name, route.upstreams[index].model or self._call.facts.model
        )


def _recent(table: OrderedDict[K, V], key: K, create: Callable[[], V]) -> V:
    if key in table:
        table.move_to_end(key)
    else:
        table[key] = create()
        if len(table) > MOST_ENTRIES:
            table.popitem(last=False)
    return table[key]
