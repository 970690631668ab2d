"""When what is held must leave after all, and how a client that waits for it is kept alive."""

import math

from unbroken.recovery.attempt import NOT_A_STREAM, Attempt
from unbroken.recovery.buffered import SMALL, BufferedBody
from unbroken.recovery.context import Effects, TurnContext
from unbroken.recovery.delivery import Delivery, Sent
from unbroken.recovery.failures import Cause, Failure, Verdict
from unbroken.recovery.memory import Share
from unbroken.recovery.policy import USUAL_IDLE
from unbroken.recovery.stream import Stream

_MORE_THAN_AN_OPENING = 1 << 18
_LARGE_PARTIAL_EVENT = 1 << 20
_PER_CHARACTER = 8  # bytes, since Python may keep each delta as a string of its own


class Holding:
    """One set of limits for events and whole bodies alike."""

    def __init__(self, context: TurnContext, client: Delivery) -> None:
        self.share = Share(context.held)
        self._kept = Share(context.kept)
        self.lifted_at: str | None = None
        """The limit that ended the hold."""
        self._context = context
        self._client = client
        self._note_content = client.pacer.note_content
        self._own_upstream_accepted = False

    def close(self) -> None:
        self.share.resize(0)
        self._kept.resize(0)

    def take_head(self, attempt: Attempt, body: BufferedBody) -> None:
        self._own_upstream_accepted |= not (attempt.is_error or attempt.candidate.fallback)
        if attempt.expects_events:
            self._client.expect_events(attempt)
        if not attempt.worth_holding:
            self._client.release(attempt, body)
        elif self._context.effects is not Effects.NONE and body.readable and not attempt.is_error:
            self._client.send_head(attempt)  # an SDK that got none would send the request again

    def take_part(self, attempt: Attempt, raw: bytes, plain: bytes, now: float) -> None:
        """Take the next bytes of a body that is no stream."""
        client, body = self._client, attempt.body
        if body is None or attempt.over:
            return
        if attempt.is_error or client.needs_events_of(attempt):
            if body.size > SMALL:  # no error is that long
                attempt.give_up(NOT_A_STREAM)
        elif client.needs_decoding and not body.readable:
            attempt.give_up(Failure(Cause.MALFORMED))
        elif body.live:
            client.pass_on(attempt, body, raw, plain)
        elif now > max(attempt.answered + client.pacer.echo_delay, self._echo_for(attempt, now)):
            self._take_slow_part(attempt, body, plain, attempt.record.bytes == len(raw), now)
        else:
            self.check_size(attempt, now)

    def takes_more_of_the_same(self, stream: Stream, out: bytes, now: float) -> bool:
        """The short cut for a delta like the last. False if it needs more than to be counted or sent."""
        if stream.over:
            return False
        held = stream.gate.held_bytes
        if not out:
            limits = self._context.limits
            total = self.share.resize(held + len(stream.reader.pending))
            return total <= limits.holds_size and held <= limits.hold_size
        if held or self.share.size or stream.backlog.size:
            return False
        self._note_content(now)
        return True

    def check_size(self, attempt: Attempt, now: float) -> None:
        limits, (held, arriving) = self._context.limits, attempt.held
        total = self.share.resize(held + arriving)
        crowded = total > limits.holds_size
        if held > limits.hold_size:
            self._lift(attempt, "hold_size", now)
        elif crowded and (
            held > _MORE_THAN_AN_OPENING or (attempt.stream and attempt.stream.gate.holds_content)
        ):
            self._lift(attempt, "holds_size", now)
        elif crowded and arriving > _LARGE_PARTIAL_EVENT:
            self._share_the_room(attempt, total, now)

    def check_time(
        self, attempt: Attempt | None, rival: Attempt | None, can_help: bool, racing: bool, now: float
    ) -> float:
        """Look after a client that is waiting. Returns when it may next need something.

        `can_help` says that another attempt is worth waiting for, and `racing` that one has been started.
        """
        if attempt and attempt.stream:
            if attempt.decided or attempt.delivered_whole:
                return math.inf
            self._count_kept_text(attempt.stream)
            self._end_long_hold(
                attempt, attempt.stream, racing or (can_help and attempt.silence(now) > USUAL_IDLE), now
            )
        if attempt and not self._context.profile.takes_keepalives:
            self._end_hold_of_head(attempt, now)
        times = [self._client.pacer.hold_until]
        if self._takes_keepalives(attempt):
            times += self._keep_alive(attempt, rival, can_help, now)
        elif attempt and self.holds_the_head_of_a_message(attempt):
            times.append(self._pass_head_on(attempt, now))
        return min((time for time in times if time > now), default=math.inf)

    def holds_the_head_of_a_message(self, attempt: Attempt) -> bool:
        """One that the client would have by now, if it had asked directly."""
        is_awaited = attempt.status == 200 and not (self._context.streaming or attempt.expects_events)
        can_follow = attempt.body is not None and attempt.body.readable
        return is_awaited and can_follow and self._client.sent is Sent.NOTHING and not self._owes_a_status

    def _pass_head_on(self, attempt: Attempt, now: float) -> float:
        """Returns when that is due. The message can still be held, judged and retried."""
        pacer = self._client.pacer
        due = max(pacer.echo_at(provider_heard=math.inf), attempt.answered + pacer.echo_delay)
        if due <= now:
            pacer.note_echo(now)
            self._client.send_head(attempt)
        return due

    def _keep_alive(
        self, attempt: Attempt | None, rival: Attempt | None, can_help: bool, now: float
    ) -> tuple[float, ...]:
        """Send what is due. Returns when the next keep-alive, echo and opening are."""
        client, pacer = self._client, self._client.pacer
        heard = max(self._last_sign_of_life(attempt), self._last_sign_of_life(rival))
        status_due = self._owes_a_status and not (attempt and attempt.status and not attempt.is_error)
        if pacer.keepalive_at(can_help, heard, status_due) <= now:
            client.keep_alive(now)
        if attempt and self.echo_at(attempt) <= now:
            client.echo(now)
        return (
            pacer.keepalive_at(can_help, heard, status_due and self._owes_a_status),
            self.echo_at(attempt) if attempt else math.inf,
            *map(pacer.open_envelope_at, (True, False)),
        )

    def echo_at(self, attempt: Attempt) -> float:
        """When the client must hear something, for the bytes of a stream that it has not been sent."""
        streams = attempt.status and attempt.expects_events
        return self._echo_for(attempt, attempt.watchdog.last_bytes) if streams else math.inf

    def _echo_for(self, attempt: Attempt, heard: float) -> float:
        return self._client.pacer.echo_at(heard, can_wait=attempt.number > 0 and self._owes_a_status)

    @property
    def _owes_a_status(self) -> bool:
        """Directly the client would get no 200, and a fallback's would cost it the status of an error."""
        return self._client.sent is Sent.NOTHING and not self._own_upstream_accepted

    def _count_kept_text(self, stream: Stream) -> None:
        """It has a pool of its own, so it never ends a hold. A rewrite that is under way needs its text."""
        envelope = stream.envelope
        crowded = self._kept.resize(envelope.kept * _PER_CHARACTER) > self._context.limits.holds_size
        if crowded and envelope.text and envelope.text.tell() and not stream.splicer.joiner:
            stream.forget_text()
            self._kept.resize(envelope.kept * _PER_CHARACTER)

    def _share_the_room(self, attempt: Attempt, total: int, now: float) -> None:
        """Half an event cannot leave, so large ones take turns to arrive. Only stalled ones pile up."""
        limits = self._context.limits
        if not self.share.may_grow(limits.holds_size, now):
            self._client.wait_for_room(self.share)
        elif total > 2 * limits.holds_size + limits.event_size:
            attempt.give_up(Failure(Cause.OVERSIZE, Verdict.PERMANENT, code="holds_size"))

    def _take_slow_part(
        self, attempt: Attempt, body: BufferedBody, plain: bytes, is_first: bool, now: float
    ) -> None:
        client = self._client
        takes_white_space = body.readable and not self._context.streaming
        if not self._context.api.known:
            return client.release(attempt, body)
        if takes_white_space and plain and attempt.undecided:
            client.send_white_space(attempt, body.content(), now)
            return body.forget()
        trickles = not is_first and now > attempt.answered + client.pacer.interval
        if takes_white_space and trickles and attempt.status == 200:
            client.send_white_space(attempt, b" ", now)
        return self.check_size(attempt, now)

    def _last_sign_of_life(self, attempt: Attempt | None) -> float:
        # Only one answer can come to a request with side effects, and it may be no stream.
        if attempt is None or (self._context.effects is not Effects.NONE and not attempt.status):
            return -math.inf
        return attempt.watchdog.last_bytes

    def _takes_keepalives(self, attempt: Attempt | None) -> bool:
        if not self._context.profile.takes_keepalives:
            return False
        client = self._client
        body_is_coming = attempt and attempt.status and not (attempt.expects_events or attempt.is_error)
        expects_events = self._context.streaming or client.stream is not None
        return client.sent is Sent.EVENTS or (expects_events and not body_is_coming)

    def _end_long_hold(self, attempt: Attempt, stream: Stream, stalled: bool, now: float) -> None:
        pacer = self._client.pacer
        if stalled:
            pacer.restart_hold(now)  # ending its hold would commit the turn to a stalled attempt
        overdue = pacer.hold_until <= now and stream.gate.next_in_line is not None
        opens_at = pacer.open_envelope_at(stream.gate.holds_content)
        envelope_due = opens_at <= now and stream.envelope.opens_with_event
        if overdue and (stream.gate.holds_content or stream.reader.thinking_open):
            # A call that has stalled does not leave unfinished, if the client can be kept waiting.
            can_wait = self._context.profile.takes_keepalives
            paused = attempt.watchdog.last_output < pacer.hold_until
            self._lift(attempt, "hold_time", now, keep_calls=paused and can_wait)
        elif overdue or envelope_due:
            # And no more: a text block that stayed empty is invalid.
            self._client.send_events(stream.open_envelope(), now, content=overdue)

    def _end_hold_of_head(self, attempt: Attempt, now: float) -> None:
        """It is the one echo that no parser sees, and some clients wait only for that."""
        client = self._client
        is_held = attempt.status and attempt.expects_events and client.sent is Sent.NOTHING
        if is_held and client.pacer.hold_until <= now:
            client.echo(now)

    def _lift(self, attempt: Attempt, limit: str, now: float, keep_calls: bool = False) -> None:
        if attempt.stream:
            out = attempt.stream.lift(keep_calls)
            self._client.send_events(out, now, content=True)
            self.lifted_at = limit if out or not keep_calls else self.lifted_at
        elif attempt.body:
            self._client.release(attempt, attempt.body)
            self.lifted_at = limit
        self.share.resize(sum(attempt.held))
