"""Relays an answer that is not a stream of events: an error, a whole message, a file."""

import asyncio
import time

from unbroken.config import Limits
from unbroken.dialects.jsontext import Document, dumps, loads
from unbroken.dialects.whole import ends_in_error, judge_message
from unbroken.recovery import codings, timers
from unbroken.recovery.events import Usage
from unbroken.recovery.failures import Cause, Failure, Phase, Verdict
from unbroken.recovery.memory import Share
from unbroken.recovery.timers import Situation
from unbroken.recovery.verdicts import judge_response
from unbroken.server.attempt import Relay, Run
from unbroken.server.streaming import StreamRelay
from unbroken.transport.answer import Answer
from unbroken.transport.outlet import Outlet
from unbroken.upstreams.outbound import Call

SMALL = 1 << 20
_EVENTS = (b"data:", b"event:", b"id:", b"retry:", b":")
_LAST_EVENT = 4096


class Unanswered(Relay):
    """Stands in while a call that is not streamed waits for its headers."""

    def feed(self, data: bytes) -> None:
        raise AssertionError("no body comes before its headers")

    def end(self, cut: Cause | None) -> Failure | None:
        return Failure(cut or Cause.EARLY_END)

    def situation(self) -> Situation:
        return Situation(streaming=False)


class WholeRelay(Relay):
    """Holds the body where a cut in it could be retried, and otherwise passes it on as it comes."""

    def __init__(
        self,
        call: Call,
        run: Run,
        answer: Answer,
        outlet: Outlet,
        limits: Limits,
        share: Share,
        stream: StreamRelay | None,
        mark: str,
    ) -> None:
        self._call = call
        self._run = run
        self._answer = answer
        self._outlet = outlet
        self._limits = limits
        self._share = share
        self._clock = asyncio.get_running_loop().time
        run.watchdog.last_output = self._clock()
        self._blank = True
        self._quiet_until = self._clock() + timers.KEEPALIVE_EVERY
        self._chunks: list[bytes] = []
        self._mark = mark if call.dialect else ""
        self._substitute = bool(self._mark or run.record.continuation)
        """Whether the client did not ask for it: it is a fallback's answer, or a continuation."""
        # A substitute's redirect would send the client somewhere that it did not choose.
        self._is_error = answer.status >= (300 if self._substitute else 400)
        self._stream = stream
        self.status, self.headers = answer.status, answer.headers
        self.body = b""
        self.live = False
        self.intact = False
        """Whether it can be the client's answer as it is."""
        self.delivered_error = False
        self.usage: Usage | None = None
        if not (self._is_error or self._worth_holding()):
            self._go_live()
        elif call.facts.side_effects and not (self._is_error or stream):
            self._open_early()

    def feed(self, data: bytes) -> None:
        run = self._run
        first_of_a_success = not (run.record.bytes or self._is_error or self.live)
        if self._stream and first_of_a_success and data.lstrip().startswith(_EVENTS):
            self._become_stream(self._stream, data)
            return
        run.record.bytes += len(data)
        now = run.watchdog.last_bytes = self._clock()
        if not self._is_error:
            run.watchdog.last_output = now
        if self.live:
            self._pass_on(data)
        else:
            self._hold(data, waited_long=now > self._quiet_until)

    def end(self, cut: Cause | None) -> Failure | None:
        self.body, self._chunks = b"".join(self._chunks), []
        if self._is_error:
            plain = self._plain() or b""
            self.intact = cut is None or Document.parse(plain) is not None
            if cut is not None:
                self.headers.popall("Content-Length", None)
            return judge_response(self.status, self.headers, plain, time.time())
        if cut is not None:
            return Failure(cut)
        failure = self._hidden_failure() if self.status == 200 else None
        if self.live and failure and failure.cause is Cause.IN_BAND:
            self.delivered_error = True
            return None
        if failure is None and self._client_reads_a_stream:
            return Failure(Cause.MALFORMED, Verdict.PERMANENT)
        if self._outlet.status is not None and not self.live:
            if (decoded := self._plain()) is None:
                return Failure(Cause.MALFORMED)
            self.body = decoded  # the client has headers that name no coding
            self.headers.popall("Content-Encoding", None)
        self.intact = failure is None or not failure.transient
        return failure

    def situation(self) -> Situation:
        return Situation(streaming=False, decided=self._is_error)

    def sign(self) -> list[str]:
        """Mark a fallback's signatures, as in a stream. Returns the ids that it may have stored."""
        dialect, plain = self._call.dialect, self._plain()
        try:
            answer, original = loads(plain or b""), loads(plain or b"")
        except ValueError:
            return []
        if dialect is None or not isinstance(answer, dict):
            return []
        ids = dialect.prefix_whole_answer(answer, self._mark)
        if answer != original and not self.live:
            self.body = dumps(answer)
            self.headers.popall("Content-Encoding", None)
            self.headers["Content-Length"] = str(len(self.body))
        return ids

    @property
    def phase(self) -> Phase:
        return Phase.WAITING if self._is_error else Phase.BODY

    @property
    def _client_reads_a_stream(self) -> bool:
        expects_events = self._substitute or self._outlet.status is not None
        return self._stream is not None and expects_events and not self.live

    def _hold(self, data: bytes, waited_long: bool) -> None:
        self._chunks.append(data)
        self._blank &= data.isspace()
        size, limits = self._run.record.bytes, self._limits
        over_limit = self._share.resize(size) > limits.holds_size or size > limits.hold_size
        coded = "Content-Encoding" in self.headers
        if self._is_error or self._client_reads_a_stream:
            if size > SMALL:
                self._answer.stop()
        elif coded and self._outlet.status is not None:  # the client has headers that name no coding
            if over_limit:
                self._answer.stop()
        elif over_limit or (waited_long and not self._mark and (coded or self._call.dialect is None)):
            self._go_live()
        elif waited_long and self._blank and not coded and self._stream is None:
            self._pass_white_space()

    def _become_stream(self, stream: StreamRelay, data: bytes) -> None:
        """Some gateways call their events JSON."""
        self._run.relay = stream
        stream.accept(self._answer)
        self._answer.divert(stream.feed)
        stream.feed(data)

    def _pass_white_space(self) -> None:
        """It keeps a slow call alive. The message that follows can still be held, judged and retried."""
        self._open_early()
        self._run.send(b"".join(self._chunks))
        self._chunks = []

    def _open_early(self) -> None:
        """Send the headers of a body that is still held, and may yet be changed or replaced."""
        if self._outlet.status is None:
            headers = self.headers.copy()
            for name in ("Content-Length", "Content-Encoding"):
                headers.popall(name, None)
            self._outlet.open(self.status, headers)

    def _worth_holding(self) -> bool:
        if self._outlet.status is not None or self._mark:
            return True
        if self._call.facts.side_effects:
            return False
        length = self.headers.get("Content-Length", "")
        small = length.isdecimal() and int(length) <= SMALL
        return small or self._call.dialect is not None or self._answer.content_type == "application/json"

    def _go_live(self) -> None:
        self.live = True
        if self._outlet.status is None:
            self._outlet.open(self.status, self.headers)
        held, self._chunks = b"".join(self._chunks), []
        self._share.resize(0)
        if held:
            self._pass_on(held)

    def _pass_on(self, data: bytes) -> None:
        """Keeps enough to see at the end whether it was an error: a small message, or a stream's end."""
        self._run.send(data)
        if self._answer.content_type == "text/event-stream":
            self._chunks = [(b"".join(self._chunks) + data[-_LAST_EVENT:])[-_LAST_EVENT:]]
        elif self._call.dialect and self._run.record.bytes <= SMALL:
            self._chunks.append(data)
        else:
            self._chunks = []

    def _hidden_failure(self) -> Failure | None:
        content_type = self._answer.content_type
        if content_type == "text/event-stream":
            return Failure(Cause.IN_BAND, Verdict.PERMANENT) if ends_in_error(self.body) else None
        kept_whole = not self.live or self._run.record.bytes <= SMALL
        plain = self._plain() if self._call.dialect and kept_whole else None
        if plain is None:
            return None
        failure, self.usage = judge_message(content_type, plain)
        return failure

    def _plain(self) -> bytes | None:
        coding = codings.coding_of(self.headers.get("Content-Encoding"))
        try:
            return codings.decode(coding, self.body, self._limits.event_size)
        except codings.CodingError:
            return None
