"""When what is held must leave after all, and how a client that waits for it is kept alive."""

import math

from unbroken.recovery import timers
from unbroken.recovery.attempt import NOT_A_STREAM, Attempt
from unbroken.recovery.delivery import Delivery, Sent
from unbroken.recovery.failures import Cause, Failure, Verdict
from unbroken.recovery.memory import Share
from unbroken.recovery.policy import USUAL_IDLE
from unbroken.recovery.setting import Setting
from unbroken.recovery.stream import Stream
from unbroken.recovery.whole import SMALL, Whole

_MORE_THAN_AN_OPENING = 1 << 18
_LARGE_PARTIAL_EVENT = 1 << 20


class Holding:
    """One set of limits for events and whole bodies alike."""

    def __init__(self, setting: Setting, client: Delivery) -> None:
        self.share = Share(setting.held)
        self.lifted_at: str | None = None
        """The limit that ended the hold."""
        self._setting = setting
        self._client = client

    def take_head(self, attempt: Attempt, whole: Whole) -> None:
        if attempt.expects_events:
            self._client.expect_events(attempt)
        if not attempt.worth_holding:
            self._client.release(attempt, whole)
        elif self._setting.side_effects and whole.readable and not attempt.is_error:
            self._client.send_head(attempt)  # an SDK that got none would send the request again

    def take_part(self, attempt: Attempt, whole: Whole, raw: bytes, plain: bytes, now: float) -> None:
        client, slow = self._client, now > attempt.answered + timers.KEEPALIVE_EVERY
        if attempt.is_error or client.needs_events_of(attempt):
            if whole.size > SMALL:  # no error is that long
                attempt.broken = NOT_A_STREAM
        elif client.needs_decoding and not whole.readable:
            attempt.broken = Failure(Cause.MALFORMED)
        elif whole.live:
            client.pass_on(attempt, whole, raw, plain)
        elif slow and not self._setting.api.known:
            client.release(attempt, whole)
        elif slow and plain and attempt.undecided and not self._setting.streaming:
            client.send_white_space(attempt, whole)
        else:
            self.check_size(attempt, now)

    def fits(self, stream: Stream) -> bool:
        """Count what it holds. Only if that is too much is there any need for `check_size`."""
        held, limits = stream.gate.held_bytes, self._setting.limits
        return (
            self.share.resize(held + len(stream.reader.pending)) <= limits.holds_size
            and held <= limits.hold_size
        )

    def check_size(self, attempt: Attempt, now: float) -> None:
        limits, (held, arriving) = self._setting.limits, attempt.held
        crowded = self.share.resize(held + arriving) > limits.holds_size
        if held > limits.hold_size:
            self._lift(attempt, "hold_size", now)
        elif crowded and (
            held > _MORE_THAN_AN_OPENING or (attempt.stream and attempt.stream.gate.holds_content)
        ):
            self._lift(attempt, "holds_size", now)
        elif crowded and arriving > _LARGE_PARTIAL_EVENT:
            attempt.broken = Failure(Cause.OVERSIZE, Verdict.PERMANENT, code="holds_size")

    def check_time(self, attempt: Attempt | None, retry_possible: bool, now: float) -> float:
        """Look after a client that is waiting. Returns when it may next need something."""
        client, pacer = self._client, self._client.pacer
        if attempt and attempt.stream and (attempt.decided or attempt.delivered_whole):
            return math.inf
        if attempt and attempt.stream:
            may_be_a_stall = attempt.may_be_writing_a_call and attempt.silence(now) > USUAL_IDLE
            if may_be_a_stall and retry_possible and not self._setting.policy.impatient_client:
                pacer.last_content = now  # or the wait for it would leave its retry no hold
            self._end_long_hold(attempt, attempt.stream, now)
        whole_is_coming = attempt and attempt.status and not (attempt.expects_events or attempt.is_error)
        if client.sent is not Sent.EVENTS and (
            whole_is_coming or not (self._setting.streaming or client.stream)
        ):
            return math.inf
        # Only one answer can come to a request with side effects, and it may be no stream.
        silent = attempt is None or (self._setting.side_effects and not attempt.status)
        heard = attempt.watchdog.last_bytes if attempt and not silent else -math.inf
        if pacer.keepalive_at(retry_possible, heard) <= now:
            client.keep_alive(now)
        times = (pacer.keepalive_at(retry_possible, heard), pacer.hold_until, pacer.open_envelope_at)
        return min((time for time in times if time > now), default=math.inf)

    def _end_long_hold(self, attempt: Attempt, stream: Stream, now: float) -> None:
        pacer = self._client.pacer
        overdue = pacer.hold_until <= now and stream.gate.next_in_line is not None
        envelope_due = pacer.open_envelope_at <= now and stream.envelope.opens_with_event
        if overdue and (stream.gate.holds_content or stream.reader.thinking_open):
            self._lift(attempt, "hold_time", now)
        elif (overdue or envelope_due) and (out := stream.open_envelope()):
            self._client.send_events(out, now)  # and no more: a text block that stayed empty is invalid
            if overdue:
                pacer.last_content = now

    def _lift(self, attempt: Attempt, limit: str, now: float) -> None:
        self.lifted_at, self._client.pacer.last_content = limit, now
        if attempt.stream:
            self._client.send_events(attempt.stream.lift(), now)
        elif attempt.whole:
            self._client.release(attempt, attempt.whole)
        self.share.resize(sum(attempt.held))
