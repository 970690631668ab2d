"""What the attempts of one caller have lately shown of one upstream and model."""

import math
from collections.abc import Callable

from unbroken.recovery.allowance import Allowance
from unbroken.recovery.policy import BreakerPolicy
from unbroken.upstreams.breaker import Breaker

RECENT = 2.0
"""For this long after good news, failures are bad luck and no outage: they hold back nobody's retry."""


class Vitals:
    def __init__(self, clock: Callable[[], float], on_open: Callable[[float], None]) -> None:
        self.breaker: Breaker | None = None
        self.watchers: dict[Callable[[], None], None] = {}
        """Each is called once and in order, when a retry that is held back may be able to go."""
        self._clock = clock
        self._on_open = on_open
        self._allowance = Allowance()
        self._good_at = -math.inf

    def tune(self, policy: BreakerPolicy) -> None:
        if self.breaker is None:
            self.breaker = Breaker(policy, self._clock, self._on_open)
        elif self.breaker.policy != policy:
            self.breaker.retune(policy)
            self._wake()

    def allowance_at(self, earliest: float) -> float:
        return 0.0 if self._is_well else max(self._allowance.next_at, earliest)

    def draw(self) -> None:
        if not self._is_well:
            self._allowance.draw(self._clock())

    def note_accepted(self) -> None:
        """A 2xx closes an open breaker, so that a probe which is slow to start blocks nobody."""
        if self.breaker and self.breaker.state != "closed":
            self.breaker.succeed()
            self._wake()

    def note_good(self) -> None:
        self._good_at = self._clock()
        self._allowance.refill()
        if self.breaker:
            self.breaker.succeed()
        self._wake()

    def note_bad(self, request: str, probe: bool) -> None:
        if self.breaker and not self._is_well:
            self.breaker.fail(request, probe)
        if probe:
            self._wake()  # they expected to wait for a slow probe, and the new cooldown may be shorter

    def release_probe(self) -> None:
        if self.breaker:
            self.breaker.release_probe()
            self._wake()

    @property
    def _is_well(self) -> bool:
        return self._clock() < self._good_at + RECENT

    def _wake(self) -> None:
        waiting, self.watchers = self.watchers, {}
        for wake in waiting:
            wake()
