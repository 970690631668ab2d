"""Captures a turn's bytes for the journal. Nothing here runs unless `journal.capture` is on."""

from collections.abc import Callable
from typing import cast

from unbroken.config import Limits
from unbroken.dialects import StreamSpec
from unbroken.journal.capture import Capture, Feed, Step, TapedStream, digest
from unbroken.recovery.memory import Pool, Share
from unbroken.recovery.stream import Stream
from unbroken.server.attempt import Relay
from unbroken.server.services import Services
from unbroken.server.whole import WholeRelay
from unbroken.telemetry.logs import log
from unbroken.telemetry.record import Record
from unbroken.transport.outlet import Outlet
from unbroken.upstreams.headers import Headers

_STEP_SIZE = 100  # a step takes memory however short it is


class Taping:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._pool = Pool()
        self._tapes: dict[str, _Tape] = {}
        services.new_stream = lambda spec, record: self._tapes[record.id].stream(spec)
        services.feed_of = lambda relay, record: self._tapes[record.id].feed(relay, len(record.attempts) - 1)

    def start(self, outlet: Outlet, record: Record, limits: Limits) -> Outlet:
        """Returns the outlet that the turn must use."""
        tape = self._tapes[record.id] = _Tape(record.id, outlet, limits, Share(self._pool))
        return tape

    def file(self, record: Record) -> None:
        """The turn is over. Its record vouches for the capture."""
        try:
            data = self._tapes.pop(record.id).close()
        except Exception:  # a capture must never cost a request
            log.exception("request %s could not be captured", record.id)
            return
        record.capture = digest(data)
        self._services.journal.note_capture(record.id, data)


class _Tape(Outlet):
    """Stands before the real outlet, so that what it notes as delivered owes nothing to the core."""

    def __init__(self, request: str, outlet: Outlet, limits: Limits, share: Share) -> None:
        self._capture = Capture(request)
        self._outlet = outlet
        self._limits = limits
        self._share = share

    def stream(self, spec: StreamSpec) -> Stream:
        self._capture.spec = spec
        return cast(Stream, TapedStream(spec.build(), self._note_step))

    def feed(self, relay: Relay, attempt: int) -> Callable[[bytes], None]:
        """Also notes the answers that never reach the core: errors, and whole messages."""
        if not isinstance(relay, WholeRelay) or self._capture.truncated:
            return relay.feed
        body = self._capture.bodies[attempt] = bytearray()

        def note_and_feed(data: bytes) -> None:
            if self._fits(len(data)):
                body.extend(data)
            relay.feed(data)

        return note_and_feed

    def close(self) -> bytes:
        self._share.resize(0)
        return self._capture.encode()

    def open(self, status: int, headers: Headers) -> None:
        self.status = status
        self._outlet.open(status, headers)

    def send(self, data: bytes) -> bool:
        if self._fits(len(data)):
            self._capture.delivered += data
        return self._outlet.send(data)

    async def drain(self) -> None:
        await self._outlet.drain()

    async def finish(self) -> None:
        await self._outlet.finish()

    async def abort(self) -> None:
        await self._outlet.abort()

    def _note_step(self, step: Step) -> None:
        if self._fits(_STEP_SIZE + (len(step.data) if isinstance(step, Feed) else 0)):
            self._capture.steps.append(step)

    def _fits(self, size: int) -> bool:
        if not self._capture.truncated:
            total = self._share.resize(self._share.size + size)
            self._capture.truncated = (
                self._share.size > self._limits.hold_size or total > self._limits.holds_size
            )
        return not self._capture.truncated
