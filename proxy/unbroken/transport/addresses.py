"""Which of a host's addresses to try first, from what became of earlier attempts."""

from collections.abc import Callable, Sequence
from enum import Enum, auto

import msgspec

_REMEMBERED = 600.0
_SILENCE_WEIGHS = 2  # in failed attempts: a reset is noticed at once, and a silence only after many seconds


class Fate(Enum):
    SILENT = auto()  # so far, or until we gave up
    BROKEN = auto()  # by the peer, so packets do arrive
    ANSWERED = auto()


class Visit(msgspec.Struct):
    """Where one attempt went, and what came of it."""

    address: str | None = None
    fate: Fate = Fate.SILENT
    is_shaking_hands: bool = False
    """Whether the peer took the connection, and TLS or a tunnel has not come about."""


def _is_ipv6(address: str) -> bool:
    return ":" in address


class Addresses:
    """Remembers, for all turns, the addresses that stayed silent while another answered."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._shunned_until: dict[str, float] = {}

    def answered(self, address: str | None, earlier: Sequence[Visit]) -> None:
        now = self._clock()
        for visit in earlier:
            if visit.address and visit.fate is Fate.SILENT:
                self._shunned_until[visit.address] = now + _REMEMBERED
        if self._shunned_until:
            self._shunned_until = {
                other: until
                for other, until in self._shunned_until.items()
                if until > now and other != address
            }

    def avoids(self, address: str | None, earlier: Sequence[Visit]) -> bool:
        return address in _failed(earlier) or self._shunned(address)

    def doubts(self, candidates: Sequence[str], earlier: Sequence[Visit]) -> dict[str, tuple[int, bool]]:
        """The lowest is the best. A silence counts against its whole IP version, which shares one path."""
        failed = _failed(earlier)
        silent = {visit.address for visit in earlier if visit.fate is Fate.SILENT}
        silent.update(filter(self._shunned, candidates))
        versions = {_is_ipv6(address) for address in candidates if address in silent}
        return {
            address: (
                failed.count(address) + _SILENCE_WEIGHS * (_is_ipv6(address) in versions),
                address in silent,
            )
            for address in candidates
        }

    def _shunned(self, address: str | None) -> bool:
        return address in self._shunned_until and self._shunned_until[address] > self._clock()


def _failed(visits: Sequence[Visit]) -> list[str]:
    return [visit.address for visit in visits if visit.address and visit.fate is not Fate.ANSWERED]
