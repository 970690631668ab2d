"""Relays a stream of events through the core, across all of a request's attempts."""

import asyncio
from collections.abc import Callable

from multidict import CIMultiDict

from unbroken.config import Limits
from unbroken.dialects import StreamSpec
from unbroken.dialects.base import Dialect
from unbroken.recovery import codings
from unbroken.recovery.events import DELTA, OUTPUT, TERMINAL
from unbroken.recovery.failures import Cause, Failure, Phase, Verdict
from unbroken.recovery.memory import Share
from unbroken.recovery.plan import Plan
from unbroken.recovery.policy import Seal
from unbroken.recovery.roles import Prefill
from unbroken.recovery.timers import Pacer, Situation
from unbroken.server.aliases import Alias
from unbroken.server.attempt import Relay, Run
from unbroken.server.services import Services
from unbroken.telemetry.record import Record, Stage
from unbroken.transport.answer import Answer
from unbroken.transport.outlet import Outlet
from unbroken.upstreams.headers import Headers
from unbroken.upstreams.outbound import Call

_MORE_THAN_AN_OPENING = 1 << 18
_LARGE_PARTIAL_EVENT = 1 << 20


class StreamRelay(Relay):
    def __init__(
        self,
        call: Call,
        dialect: Dialect,
        plan: Plan,
        outlet: Outlet,
        record: Record,
        limits: Limits,
        services: Services,
        enter: Callable[[Stage], None],
    ) -> None:
        seal = call.policy.seal or Seal.BLOCK
        hold = call.rung.hold if call.rung else call.policy.hold
        spec = StreamSpec(dialect.name, call.facts, hold, seal, limits.event_size, call.rung)
        self.stream = services.new_stream(spec, record)
        self._call = call
        self._plan = plan
        self._outlet = outlet
        self._record = record
        self._limits = limits
        self._services = services
        self._enter = enter
        self._clock = services.loop.time
        self._held = Share(services.held)
        self._status, self._headers = 200, CIMultiDict({"Content-Type": dialect.wire.content_type})
        self._content_type = dialect.wire.content_type
        self._decoder: codings.Decoder | None = None
        self._broken: Failure | None = None
        self._advances = self._latest = 0
        self._mark = ""
        self._run: Run
        self._begun = False  # a request can wait for a breaker before its first attempt
        self.pacer = Pacer(limits.hold_time, self._clock(), early_headers=not call.policy.tireless_client)
        self._timer: asyncio.Handle = services.loop.call_later(self.pacer.shortest, self._pace)

    def begin(self, run: Run, mark: str, prefill: Prefill | None) -> None:
        self._run, self._mark, self._begun = run, mark, True
        self._decoder = self._broken = None
        self._advances = self._latest = 0
        self.stream.begin(mark, prefill)

    def accept(self, answer: Answer) -> None:
        """The upstream answered 2xx. Its headers wait for the first bytes that may leave."""
        self._status, self._headers = answer.status, answer.headers
        self._headers.popall("Content-Length", None)
        self._headers.setdefault("Content-Type", self._content_type)
        self.pacer.accepted = True
        self._run.watchdog.last_bytes = self._clock()
        if coding := codings.coding_of(self._headers.pop("Content-Encoding", None)):
            try:
                self._decoder = codings.Decoder(coding, self._limits.event_size)
            except codings.CodingError:
                self._break(Failure(Cause.MALFORMED, Verdict.PERMANENT, code="UnknownContentEncoding"))
        if self._call.facts.side_effects:
            self._open()

    def feed(self, data: bytes) -> None:
        run, stream = self._run, self.stream
        run.record.bytes += len(data)
        now = run.watchdog.last_bytes = self._clock()
        if self._decoder is not None:
            data = self._decode(self._decoder, data)
        out = stream.feed(data, now)
        if out:
            self._send(out, now)
        if stream.latest != self._latest:
            self._labels_changed(now)
        if stream.advances != self._advances:
            self._advances = stream.advances
            run.watchdog.last_output = now
            if out:
                self.pacer.last_content = now
        if not out or self._held.size or stream.gate.held_bytes:
            self._count_held(now)
        if stream.over and run.answer is not None:
            run.answer.stop()

    def end(self, cut: Cause | None) -> Failure | None:
        stream = self.stream
        out = stream.end(self._broken or Failure(cut or Cause.EARLY_END))
        if stream.failure is None:
            self._remember_ids()
        if out:
            self._send(out, self._clock())
        return stream.failure

    def situation(self) -> Situation:
        stream, plan = self.stream, self._plan
        exposure, produced = stream.exposure, stream.produced
        unsafe = plan.unsafe(exposure)
        spent = plan.spent(exposure, produced, stream.sealed)
        return Situation(
            decided=self.decided,
            complete=stream.reader.complete,
            flowing=bool(stream.latest & DELTA),
            produced=produced,
            hidden_thinking=stream.reader.thinking_open and not stream.latest & DELTA,
            retry_possible=not (unsafe or spent),
            budget_spent=bool(spent),
        )

    @property
    def phase(self) -> Phase:
        return self.stream.phase

    @property
    def decided(self) -> bool:
        return bool(self.stream.seen & TERMINAL) or self.stream.refused

    @property
    def delivered_whole(self) -> bool:
        stream = self.stream
        return stream.reader.complete and not (stream.refused or stream.gate.holds_content)

    def send_last(self, data: bytes) -> None:
        """Send an error, after which nothing may follow."""
        self._timer.cancel()
        self._open()
        self._outlet.send(data)

    def close(self) -> None:
        self._timer.cancel()
        self._held.resize(0)

    def _send(self, data: bytes, now: float) -> None:
        if self._outlet.status is None:
            self._open()
        self.pacer.last_sent = now
        self._run.send(data)

    def _open(self, headers: Headers | None = None) -> None:
        if self._outlet.status is None:
            headers = self._headers if headers is None else headers
            headers["X-Accel-Buffering"] = "no"
            self._outlet.open(self._status, headers)

    def _decode(self, decoder: codings.Decoder, data: bytes) -> bytes:
        try:
            return decoder.feed(data)
        except codings.TooLargeError:
            self._break(Failure(Cause.OVERSIZE, Verdict.PERMANENT))
        except codings.CodingError:
            self._break(Failure(Cause.MALFORMED))
        return b""

    def _break(self, failure: Failure) -> None:
        self._broken = failure
        if self._run.answer is not None:
            self._run.answer.stop()

    def _labels_changed(self, now: float) -> None:
        stream, attempt = self.stream, self._run.record
        self._latest = stream.latest
        if attempt.first_output is None and stream.seen & OUTPUT:
            attempt.first_output = round(now - self._run.started, 3)
        if stream.latest & TERMINAL:
            self._remember_ids()  # the client may send its next turn before this stream's body ends
        self._enter(self._stage())

    def _stage(self) -> Stage:
        if self.stream.gate.holds_content:
            return Stage.HOLDING
        if self.stream.gate.committed:
            return Stage.ANSWERING
        return Stage.THINKING if self.stream.phase is Phase.THINKING else Stage.WAITING

    def _remember_ids(self) -> None:
        envelope, aliases = self.stream.envelope, self._services.aliases
        if envelope.alias is None:
            return
        (clients_id, real_id), envelope.alias = envelope.alias, None
        if clients_id != real_id or self._mark:
            aliases.remember(clients_id, Alias(real_id, self._mark))
        for stored_id in {real_id, *envelope.stored_ids} - {clients_id} if self._mark else ():
            aliases.remember(stored_id, Alias(stored_id, self._mark))

    def _count_held(self, now: float) -> None:
        gate, limits, partial = self.stream.gate, self._limits, len(self.stream.reader.pending)
        total = self._held.resize(gate.held_bytes + partial)
        if gate.held_bytes > limits.hold_size:
            self._lift("hold_size", now)
        elif total > limits.holds_size and (gate.holds_content or gate.held_bytes > _MORE_THAN_AN_OPENING):
            self._lift("holds_size", now)
        elif total > limits.holds_size and partial > _LARGE_PARTIAL_EVENT:
            self._break(Failure(Cause.OVERSIZE, Verdict.PERMANENT, code="holds_size"))

    def _lift(self, limit: str, now: float) -> None:
        self._record.hold_lifted = limit
        self.pacer.last_content = now
        if out := self.stream.lift():
            self._send(out, now)
        self._held.resize(len(self.stream.reader.pending))
        self._enter(self._stage())

    def _pace(self) -> None:
        """Look after a client that is waiting, and come back when it next may need something."""
        now, pacer = self._clock(), self.pacer
        due = [now + pacer.shortest]
        run = self._run if self._begun else None
        if not (self.decided or self.delivered_whole or (run and run.held_up)):
            if run and run.answer:
                due += self._end_long_hold(now)
            retry_possible = run is None or run.record.cause is not None or self.situation().retry_possible
            heard = run.watchdog.last_bytes if run else 0.0
            if pacer.keepalive_at(retry_possible, heard) <= now:
                self._keep_alive(now)
            due.append(pacer.keepalive_at(retry_possible, heard))
        self._timer = self._services.loop.call_later(min(due) - now + 0.001, self._pace)

    def _end_long_hold(self, now: float) -> list[float]:
        stream, pacer = self.stream, self.pacer
        overdue = pacer.hold_until <= now and stream.gate.next_in_line is not None
        envelope_due = pacer.open_envelope_at <= now and stream.envelope.opens_with_event
        if overdue and (stream.gate.holds_content or stream.reader.thinking_open):
            self._lift("hold_time", now)
        elif (overdue or envelope_due) and (out := stream.open_envelope()):
            self._send(out, now)  # and no more: a text block that stayed empty is invalid
            if overdue:
                pacer.last_content = now
        return [time for time in (pacer.hold_until, pacer.open_envelope_at) if time > now]

    def _keep_alive(self, now: float) -> None:
        if self._outlet.status is None:
            headers = self._headers.copy()
            for name in ("Unbroken-Upstream", "Unbroken-Attempts"):
                headers.popall(name, None)  # another attempt may be the one that answers
            self._open(headers)
        self.pacer.last_sent = now
        self._outlet.send(self.stream.keepalive())
