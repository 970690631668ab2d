"""What the client has been sent. Nothing else writes to it."""

from enum import Enum, auto

from multidict import CIMultiDict

from unbroken.recovery.attempt import Attempt
from unbroken.recovery.buffered import SMALL, BufferedBody
from unbroken.recovery.context import TurnContext
from unbroken.recovery.failures import Problem
from unbroken.recovery.memory import Share
from unbroken.recovery.messages import (
    Abort,
    Command,
    Finish,
    Headers,
    Later,
    Remember,
    Send,
    SendHead,
    WaitForRoom,
)
from unbroken.recovery.pacing import Pacer
from unbroken.recovery.rule import Exposure
from unbroken.recovery.stream import Stream

_ABOUT_THE_BYTES = ("Content-Length", "Content-Encoding")
_ABOUT_THE_ATTEMPT = ("Unbroken-Upstream", "Unbroken-Attempts")


class Sent(Enum):
    NOTHING = auto()  # so any status can follow
    HEAD = auto()  # a success's head that names no length or coding, and perhaps white space
    EVENTS = auto()  # or keep-alives, so only events can follow
    BODY = auto()  # part of a whole body, so only its rest can follow


class Delivery:
    """`sent` says what may still follow, and `exposure` what a retry would have to undo."""

    def __init__(self, context: TurnContext, commands: list[Command], now: float) -> None:
        self.sent = Sent.NOTHING
        self.pacer = Pacer(context.limits.hold_time, context.profile, context.wait, now)
        self.stream: Stream | None = None
        self.status = 0
        self._api = context.api
        self._streaming = context.streaming
        self._frozen = context.frozen
        self._acts_on_think_tags = context.profile.acts_on_think_tags
        self._commands = commands
        self._stream_headers: Headers = CIMultiDict()
        self._decoded = False
        self._to_remember: Attempt | None = None

    @property
    def exposure(self) -> Exposure:
        if self.sent is Sent.BODY:
            return Exposure.COMMITTED
        exposure = self.stream.exposure if self.stream else Exposure.NOTHING
        return Exposure.COMMITTED if exposure is Exposure.THINKING and not self._may_seal else exposure

    @property
    def _may_seal(self) -> bool:
        is_in_text = self.stream is not None and self.stream.envelope.thinks_in_text
        return not (self._frozen or (is_in_text and self._acts_on_think_tags))

    @property
    def sealed(self) -> int:
        return self.stream.splicer.sealed if self.stream else 0

    @property
    def needs_decoding(self) -> bool:
        return self.sent is Sent.HEAD or self._decoded

    def needs_events_of(self, attempt: Attempt) -> bool:
        """Whether its answer is a whole body where only events will do."""
        only_events = self.sent is Sent.EVENTS or (self._streaming and attempt.is_substitute)
        return only_events and not attempt.expects_events

    def can_take(self, attempt: Attempt, is_latest: bool) -> bool:
        """Whether a failed attempt's own body can still be the answer."""
        follows = self.sent is not Sent.EVENTS and is_latest and attempt.status == self.status
        return self.sent is Sent.NOTHING or follows

    def expect_events(self, attempt: Attempt) -> None:
        """Its headers wait for the first bytes that may leave."""
        self.stream = attempt.stream or self.stream
        self._stream_headers = attempt.headers
        self.pacer.note_accepted()

    def send_head(self, attempt: Attempt) -> None:
        """Ahead of a body that may yet be decoded, changed or replaced."""
        if attempt.expects_events:
            self._send_stream_head()
        elif self.sent is Sent.NOTHING:
            self._send_head(attempt.status, _without(attempt.headers, *_ABOUT_THE_BYTES))

    def send_events(self, data: bytes, now: float, content: bool = False) -> None:
        if data:
            (self.pacer.note_content if content else self.pacer.note_sent)(now)
            self._send_events(data)

    def keep_alive(self, now: float) -> None:
        self._send_stream_head(*_ABOUT_THE_ATTEMPT)  # another attempt may be the one that answers
        self.send_events(self._api.stream.keepalive(), now)

    def echo(self, now: float) -> None:
        """The least that resets a read time-out. The first time, that is the head."""
        self.pacer.note_echo(now)
        if self.sent is Sent.NOTHING:
            self._send_stream_head(*_ABOUT_THE_ATTEMPT)
        else:
            self._send_events(self._api.stream.keepalive(bare=True))

    def send_white_space(self, attempt: Attempt, space: bytes, now: float) -> None:
        """It keeps a slow call alive. The message that follows can still be held, judged and retried."""
        self.pacer.note_echo(now)
        self.send_head(attempt)
        self._commands.append(Send(space))

    def release(self, attempt: Attempt, body: BufferedBody) -> None:
        """Send what is held of a whole body. Its rest must follow through `pass_on`."""
        self._decoded = self.sent is Sent.HEAD
        if self.sent is Sent.NOTHING:
            self._send_head(attempt.status, attempt.headers)
        self.sent, body.live = Sent.BODY, True
        if held := body.content(self._decoded):
            self._commands.append(Send(held))

    def pass_on(self, attempt: Attempt, body: BufferedBody, raw: bytes, plain: bytes) -> None:
        self._commands.append(Send(plain if self._decoded else raw))
        if body.size > SMALL or body.shortened or attempt.is_unknown_stream:
            body.forget(but_the_end=True)

    def wait_for_room(self, share: Share) -> None:
        self._commands.append(WaitForRoom(share))

    def remember_ids(self, attempt: Attempt) -> None:
        if self._backlog:  # the envelope has not met all of them yet
            self._to_remember = attempt
            return
        mark, aliases = attempt.candidate.mark, attempt.take_aliases()
        self._commands += [
            Remember(known, real, mark) for known, real in aliases.items() if mark or known != real
        ]

    def take_after_all(self, flawed: Attempt, attempts: int, now: float) -> None:
        """Make an attempt with a flawed ending the answer. It is still to `finish`."""
        flawed.record.discarded, flawed.headers["Unbroken-Attempts"] = 0, str(attempts)
        if flawed.stream:
            self.expect_events(flawed)
            self.send_events(flawed.stream.refuse(), now)
        self.remember_ids(flawed)

    def finish(self, attempt: Attempt, success: bool) -> None:
        if attempt.body and not attempt.body.live:
            self.release(attempt, attempt.body)
        self._commands.append(Finish(success))

    def refuse(self, stream: Stream, now: float) -> None:
        """End with the provider's own error events."""
        self.send_events(stream.refuse(), now)
        self._commands.append(Abort())

    def end_early(self) -> None:
        """As the upstream did. Only for a client that knows such a stream for a failure."""
        self._send_stream_head()
        self._commands.append(Finish(success=False))

    def fail(
        self, problem: Problem, headers: dict[str, str], now: float, worded: bool = True, reset: bool = True
    ) -> None:
        """Once the head has left, a failure that is not `worded` is only a broken connection."""
        own, body = self._api.error_response(problem)
        if self.sent is Sent.NOTHING:
            self._send_head(problem.status, CIMultiDict(own | headers | {"Content-Length": str(len(body))}))
            self._commands += [Send(body), Finish(success=False)]
            return
        if worded and (self.sent is Sent.EVENTS or (self.sent is Sent.HEAD and self.pacer.accepted)):
            self.send_events(self._api.stream.fail(problem), now)
        elif worded and self.sent is Sent.HEAD:
            self._commands.append(Send(body))
        self._commands.append(Abort(reset))

    @property
    def _backlog(self) -> int:
        return self.stream.backlog.size if self.stream else 0

    def _send_more(self, now: float) -> None:
        """The turn has gone on as if all had been sent, so this goes ahead of its commands since."""
        assert self.stream is not None
        since, data = self._commands.copy(), self.stream.more()
        self._commands.clear()
        attempt, self._to_remember = self._to_remember, None
        if attempt:
            self.remember_ids(attempt)
        self.send_events(data, now, content=True)
        self._commands += since

    def _send_events(self, data: bytes) -> None:
        if data:
            self._send_stream_head()
            self.sent = Sent.EVENTS
            self._commands.append(Send(data))
            if self._backlog:
                self._commands.append(Later(self._send_more, self._backlog))

    def _send_stream_head(self, *omitted: str) -> None:
        if self.sent is Sent.NOTHING:
            headers = _without(self._stream_headers, *_ABOUT_THE_BYTES, *omitted)
            headers.setdefault("Content-Type", self._api.content_type)
            headers["X-Accel-Buffering"] = "no"
            self._send_head(200, headers)

    def _send_head(self, status: int, headers: Headers) -> None:
        self.sent, self.status = Sent.HEAD, status
        self._commands.append(SendHead(status, headers))


def _without(headers: Headers, *names: str) -> Headers:
    kept = headers.copy()
    for name in names:
        kept.popall(name, None)
    return kept
