"""Captures a turn's bytes for the journal. Nothing here runs unless `journal.capture` is on."""

from typing import cast

from unbroken.config import Limits
from unbroken.dialects import StreamSpec
from unbroken.journal.capture import Capture, Feed, Step, TapedStream, digest
from unbroken.recovery.stream import Stream
from unbroken.server.attempt import Run
from unbroken.server.memory import Pool, Share
from unbroken.server.outlet import Outlet
from unbroken.server.services import Services
from unbroken.server.turn import Turn
from unbroken.server.whole import WholeRelay
from unbroken.telemetry.logs import log
from unbroken.telemetry.record import Record
from unbroken.upstreams.answer import Answer
from unbroken.upstreams.headers import Headers
from unbroken.upstreams.outbound import Call

_STEP_SIZE = 100  # a step takes memory however short it is


class Taping:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._pool = Pool()
        self._tapes: dict[str, _Tape] = {}
        services.new_stream = lambda spec, record: self._tapes[record.id].stream(spec)

    def turn(self, call: Call, outlet: Outlet, record: Record, limits: Limits) -> Turn:
        tape = self._tapes[record.id] = _Tape(record.id, outlet, limits, Share(self._pool))
        return _TapedTurn(call, tape, record, limits, self._services)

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

    def note_body(self, attempt: int, data: bytes) -> None:
        if self._fits(len(data)):
            self._capture.bodies.setdefault(attempt, bytearray()).extend(data)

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


class _TapedTurn(Turn):
    """Also notes the answers that never reach the core: errors, and whole messages."""

    def __init__(self, call: Call, tape: _Tape, record: Record, limits: Limits, services: Services) -> None:
        super().__init__(call, tape, record, limits, services)
        self._tape = tape

    def _choose_relay(self, run: Run, answer: Answer) -> None:
        super()._choose_relay(run, answer)
        if not isinstance(run.relay, WholeRelay):
            return
        attempt, feed = len(self.record.attempts) - 1, run.relay.feed

        def note_and_feed(data: bytes) -> None:
            self._tape.note_body(attempt, data)
            feed(data)

        self._tape.note_body(attempt, b"")
        run.relay.feed = note_and_feed  # type: ignore[method-assign]
