"""What all requests share about each upstream: breakers and retry allowances, in bounded tables."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeVar

from unbroken.recovery.allowance import Allowance
from unbroken.recovery.policy import BreakerPolicy
from unbroken.upstreams.breaker import Breaker

MOST_ENTRIES = 1024  # models and credentials are the clients' to choose

K = TypeVar("K")
V = TypeVar("V")


class Target(NamedTuple):
    route: str
    upstream: str
    model: str


class Health:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._breakers: OrderedDict[Target, Breaker] = OrderedDict()
        self._allowances: OrderedDict[tuple[str, str, str], Allowance] = OrderedDict()
        self.on_open: list[Callable[[Target, float], None]] = []
        """Told of each breaker that opens, and for how many seconds."""

    def breaker(self, target: Target, policy: BreakerPolicy) -> Breaker:
        if (known := self._breakers.get(target)) and known.policy != policy:
            del self._breakers[target]  # the configuration was reloaded
        return _recent(
            self._breakers, target, lambda: Breaker(policy, self._clock, partial(self._opened, target))
        )

    def allowance(self, target: Target, caller: str = "") -> Allowance:
        """An upstream's allowance, or with `caller` the one for that credential's rate limits."""
        key = (target.route, target.upstream, caller)
        return _recent(self._allowances, key, lambda: Allowance(self._clock()))

    def breakers(self) -> Iterator[tuple[Target, Breaker]]:
        yield from self._breakers.items()

    def _opened(self, target: Target, seconds: float) -> None:
        for listener in self.on_open:
            listener(target, seconds)


def _recent(table: OrderedDict[K, V], key: K, create: Callable[[], V]) -> V:
    if key in table:
        table.move_to_end(key)
    else:
        table[key] = create()
        if len(table) > MOST_ENTRIES:
            table.popitem(last=False)
    return table[key]
