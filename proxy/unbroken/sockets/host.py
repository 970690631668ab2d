from collections.abc import Awaitable, Callable
from typing import Protocol

from unbroken.config import Limits
from unbroken.recovery.memory import Pool, Share
from unbroken.sockets.link import Link
from unbroken.telemetry.record import Record
from unbroken.transport.client import Client
from unbroken.transport.dial import Dial
from unbroken.transport.driver import Carrier, Driver
from unbroken.transport.outlet import Outlet
from unbroken.upstreams.outbound import Call


class Host(Protocol):
    """The proxy, as one socket uses it."""

    client: Client
    bodies: Pool
    moves_to_http: bool

    @property
    def limits(self) -> Limits: ...

    def new_record(self) -> Record: ...

    async def recorded(
        self, record: Record, outlet: Outlet, work: Callable[[Share], Awaitable[None]]
    ) -> None:
        """Tells the client of a rejection or a bug in `work`, and hands in the record."""

    async def understand(self, body: bytes, record: Record, share: Share, repeatable: bool) -> Call:
        """As a POST with the socket's own headers. Raises `RejectedError`."""

    async def play(self, call: Call, outlet: Outlet, record: Record, carrier: Carrier) -> None: ...

    def driver_of(self, record: Record) -> Driver | None: ...

    async def open_link(self, dial: Dial) -> Link: ...

    def is_outdated(self, link: Link) -> bool:
        """Whether the machine has slept, or the upstream's settings have changed, since it was opened."""

    def refuse_next_upgrade(self) -> None: ...
