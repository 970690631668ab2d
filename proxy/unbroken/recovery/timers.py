"""When a silent provider counts as cut, and when a waiting client must hear from us.

Both classes only do arithmetic on times that the caller notes, so an event costs no timer.
"""

import math

import msgspec

from unbroken.recovery.failures import Cause
from unbroken.recovery.policy import Timeouts

KEEPALIVE_EVERY = 15.0
EARLY_HEADERS_AFTER = 50.0  # Gemini CLI wants headers within 60 s
OPEN_ENVELOPE_AFTER = 90.0
LINGER = 10.0  # for usage and the end of the body, once the outcome is known
HIDDEN_WORK_FACTOR = 4


class Situation(msgspec.Struct, frozen=True):
    """What the timers need to know about the attempt at this moment."""

    streaming: bool = True
    decided: bool = False
    """The stream is complete, or has carried a permanent error."""
    complete: bool = False
    """The answer is whole so far, but its API has not said that nothing more will come."""
    flowing: bool = False
    """Thinking or text deltas were arriving."""
    produced: bool = False
    hidden_thinking: bool = False
    retry_possible: bool = True


class Watchdog:
    """One attempt's timers."""

    __slots__ = ("_stalls", "_started", "_timeouts", "last_bytes", "last_output")

    def __init__(self, timeouts: Timeouts, stalls: int, now: float) -> None:
        self._timeouts = timeouts
        self._stalls = stalls
        self._started = self.last_bytes = self.last_output = now

    @property
    def shortest(self) -> float:
        """No event can bring a deadline nearer than this, so looking this often misses none."""
        limits = self._timeouts
        hedge = None if limits.hedge == "auto" else limits.hedge
        return min(
            filter(None, (LINGER, limits.idle, limits.silence, limits.progress, limits.first_output, hedge))
        )

    def excuse(self, seconds: float, now: float) -> None:
        """Take out time during which the client was the slow side, or the machine slept."""
        times = (self._started, self.last_bytes, self.last_output)
        self._started, self.last_bytes, self.last_output = (min(time + seconds, now) for time in times)

    def deadline(self, now: Situation) -> tuple[float, Cause]:
        limits = self._timeouts
        if now.decided:
            return self.last_output + min(LINGER, limits.idle or LINGER), Cause.IDLE

        hidden = HIDDEN_WORK_FACTOR if now.hidden_thinking or not now.streaming else 1
        running = [(self.last_output, limits.progress and limits.progress * hidden, Cause.PROGRESS)]
        if now.streaming:
            running.append((self.last_bytes, limits.silence, Cause.SILENCE))
        if now.complete or (now.flowing and now.retry_possible):
            running.append((self.last_bytes, limits.idle, Cause.IDLE))
        if now.streaming and now.retry_possible and not (now.produced or now.hidden_thinking):
            running.append((self._started, limits.first_output, Cause.FIRST_OUTPUT))

        # To stop a stream that nothing can replace is to lose it, so that waits longer than SDKs do.
        irreplaceable = now.streaming and not (now.retry_possible or now.complete)
        scale = 2.0 ** min(self._stalls + irreplaceable, 16)
        deadlines = [(since + limit * scale, cause) for since, limit, cause in running if limit]
        return min(deadlines, default=(math.inf, Cause.PROGRESS))


class Pacer:
    """One streaming client's timers."""

    __slots__ = (
        "_early_headers",
        "_hold_time",
        "_started",
        "accepted",
        "last_content",
        "last_sent",
        "retrying",
    )

    def __init__(self, hold_time: float, now: float, early_headers: bool = True) -> None:
        """Codex must get no `early_headers`: they start a timer that only a response's events would reset."""
        self._hold_time = hold_time
        self._early_headers = early_headers
        self._started = self.last_sent = self.last_content = now
        self.accepted = False
        """An upstream has answered 2xx."""
        self.retrying = False

    @property
    def shortest(self) -> float:
        return min(KEEPALIVE_EVERY, self._hold_time)

    def excuse(self, seconds: float) -> None:
        self._started += seconds
        self.last_content += seconds

    @property
    def hold_until(self) -> float:
        return self.last_content + self._hold_time

    @property
    def open_envelope_at(self) -> float:
        return self._started + OPEN_ENVELOPE_AFTER

    def keepalive_at(self, retry_possible: bool, provider_heard: float) -> float:
        if not retry_possible and provider_heard <= self.last_sent:
            return math.inf  # hiding a silence that we can do nothing about would disarm the client's timers
        due = self.last_sent + KEEPALIVE_EVERY
        if self.accepted:
            return due
        if self.retrying and self._early_headers:
            return max(due, self._started + EARLY_HEADERS_AFTER)
        return math.inf
