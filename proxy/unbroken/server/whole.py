"""Relays an answer that is not a stream of events: an error, a whole message, a file."""

import asyncio
import time

from unbroken.config import Limits
from unbroken.dialects.jsontext import Document, dumps, loads
from unbroken.recovery import timers
from unbroken.recovery.failures import Cause, Failure, Phase, Verdict
from unbroken.recovery.timers import Situation
from unbroken.recovery.verdicts import judge_event, judge_response
from unbroken.server.attempt import Relay, Run
from unbroken.server.memory import Share
from unbroken.server.outlet import Outlet
from unbroken.upstreams import codings
from unbroken.upstreams.answer import Answer
from unbroken.upstreams.outbound import Call

SMALL = 1 << 20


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
        self, call: Call, run: Run, answer: Answer, outlet: Outlet, limits: Limits, share: Share
    ) -> None:
        self._call = call
        self._run = run
        self._answer = answer
        self._outlet = outlet
        self._limits = limits
        self._share = share
        self._clock = asyncio.get_running_loop().time
        self._answered_at = run.watchdog.last_output = self._clock()
        self._chunks: list[bytes] = []
        self._is_error = answer.status >= 400
        self.status, self.headers = answer.status, answer.headers
        self.body = b""
        self.live = False
        self.intact = False
        if not (self._is_error or self._worth_holding()):
            self._go_live()

    def feed(self, data: bytes) -> None:
        run = self._run
        run.record.bytes += len(data)
        now = run.watchdog.last_bytes = self._clock()
        if not self._is_error:
            run.watchdog.last_output = now
        if self.live:
            run.send(data)
            return
        self._chunks.append(data)
        over_limit = self._share.resize(run.record.bytes) > self._limits.holds_size
        if self._is_error or self._outlet.status is not None:
            if run.record.bytes > SMALL:
                self._answer.stop()
        # Some providers trickle white space to keep a slow call alive, and the client needs it too.
        elif (
            over_limit
            or run.record.bytes > self._limits.hold_size
            or now > self._answered_at + timers.KEEPALIVE_EVERY
        ):
            self._go_live()

    def end(self, cut: Cause | None) -> Failure | None:
        self.body, self._chunks = b"".join(self._chunks), []
        if self._is_error:
            self.intact = True
            if cut is not None:
                self.headers.popall("Content-Length", None)
            return judge_response(self.status, self.headers, self._plain() or b"", time.time())
        if cut is not None:
            return Failure(cut)
        failure = None if self.live or self.status != 200 else self._hidden_failure()
        if failure is None and not self.live and self._outlet.status is not None:
            return Failure(
                Cause.MALFORMED, Verdict.PERMANENT, self.status
            )  # the client is reading a stream by now
        self.intact = failure is None or not failure.transient
        return failure

    def situation(self) -> Situation:
        return Situation(streaming=False, decided=self._is_error)

    def sign(self, mark: str) -> list[str]:
        """Mark a fallback's signatures, as in a stream. Returns the ids that it may have stored."""
        dialect, plain = self._call.dialect, self._plain()
        try:
            answer, original = loads(plain or b""), loads(plain or b"")
        except ValueError:
            return []
        if dialect is None or not isinstance(answer, dict):
            return []
        ids = dialect.sign_whole(answer, mark)
        if answer != original:
            self.body = dumps(answer)
            self.headers.popall("Content-Encoding", None)
            self.headers["Content-Length"] = str(len(self.body))
        return ids

    @property
    def phase(self) -> Phase:
        return Phase.WAITING if self._is_error else Phase.BODY

    def _worth_holding(self) -> bool:
        if self._outlet.status is not None:
            return True
        if self._call.facts.side_effects:
            return False
        length = self.headers.get("Content-Length", "")
        small = length.isdecimal() and int(length) <= SMALL
        return small or self._call.dialect is not None or self._answer.content_type == "application/json"

    def _go_live(self) -> None:
        self.live = True
        self._outlet.open(self.status, self.headers)
        if self._chunks:
            self._run.send(b"".join(self._chunks))
        self._chunks = []
        self._share.resize(0)

    def _hidden_failure(self) -> Failure | None:
        """A 200 can carry an error, or half a message."""
        if self._call.dialect is None or self._answer.content_type != "application/json":
            return None
        plain = self._plain()
        if plain is None or plain.lstrip()[:1] not in (b"{", b""):
            return None
        document = Document.parse(plain)
        if document is None:
            return Failure(Cause.EARLY_END)
        return judge_event(plain) if document.get("error") else None

    def _plain(self) -> bytes | None:
        coding = codings.coding_of(self.headers.get("Content-Encoding"))
        try:
            return codings.decode(coding, self.body, self._limits.event_size)
        except codings.CodingError:
            return None
