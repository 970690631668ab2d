"""One request's connection, and how far it got."""

import asyncio
from collections.abc import Iterable
from contextvars import ContextVar

from multidict import CIMultiDict

from unbroken.config.model import is_loopback
from unbroken.recovery.policy import Timeouts
from unbroken.transport.addresses import Fate, Visit
from unbroken.transport.liveness import PathWatch
from unbroken.upstreams.headers import Headers

_FOR_A_SLOW_PATH = 3
_EVERY = 4


class Dial:
    def __init__(self, expendable: bool = True, earlier: Iterable["Dial"] = ()) -> None:
        """`earlier` has the turn's other attempts. This one avoids the addresses that did not answer them."""
        self.visit = Visit()
        self.earlier = [dial.visit for dial in earlier]
        self.transport: asyncio.Transport | None = None
        self.pausable: asyncio.Transport | None = None
        """What to pause: that transport, or the tunnel that it runs in."""
        self.reused = False
        self.connected_at = 0.0
        self.handshake: Headers = CIMultiDict()
        """The headers that answered a WebSocket's upgrade."""
        self._expendable = expendable
        self._watch: PathWatch | None = None

    def limit(self, timeouts: Timeouts) -> float | None:
        """On connecting. Among handshakes that run out of time, one now and then gets longer."""
        slow = [visit.is_shaking_hands and visit.fate is Fate.SILENT for visit in self.earlier]
        is_patient = sum(slow) % _EVERY == _EVERY - 1 and slow[-1] and "connect" not in timeouts.chosen
        return timeouts.connect and timeouts.connect * (_FOR_A_SLOW_PATH if is_patient else 1)

    def expendable(self, expendable: bool) -> None:
        """Whether a plain re-issue could replace it. Only then is a silent path given up after 25 s."""
        self._expendable = expendable
        if self._watch:
            self._watch.expendable(expendable)

    @property
    def path_died(self) -> bool:
        return bool(self._watch and self._watch.gave_up)

    def connected(self, transport: asyncio.Transport | None, address: str | None, reused: bool) -> None:
        self.transport, self.visit.address, self.reused = transport, address, reused
        self.visit.is_shaking_hands = False
        self.connected_at = asyncio.get_running_loop().time()
        if transport and address and not is_loopback(address):
            self._watch = PathWatch(transport, self._expendable)

    def answered(self) -> None:
        if self._watch:
            self._watch.request_arrived()

    def hang_up(self, keep_connection: bool) -> None:
        self.answered()
        self._watch = None  # the connection may go on to serve another request
        if self.transport is not None and not keep_connection:
            self.transport.abort()  # closing would wait for a peer that may be dead


# Set weakly. A connection keeps its context, and in that cycle its buffers would outlast it by minutes.
current_dial: ContextVar[Dial] = ContextVar("dial")
