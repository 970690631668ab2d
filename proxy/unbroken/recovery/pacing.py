"""The clocks of a waiting client: when it needs a keep-alive, and when a hold has lasted long enough.

An echo is a keep-alive in place of the provider's bytes that we hold, which would have reset a read time-out.
"""

import math

from unbroken.recovery.profile import Profile

KEEPALIVE_EVERY = 15.0
ECHO_AFTER = 3.0  # httpx's default read time-out is 5 s
_ECHO_DELAY = 0.5
EARLY_HEADERS_AFTER = 50.0  # some clients want headers within 60 s
OPEN_ENVELOPE_AFTER = 90.0
_OPEN_ENVELOPE_EARLY = 15.0
_BEFORE_THE_CLIENTS_LIMIT = 0.9


class Pacer:
    """It is told what happens, and nothing else writes its times."""

    __slots__ = (
        "_accepted", "_head_after", "_hold_since", "_hold_time", "_last_content", "_last_echo", "_last_sent",
        "_profile", "_retrying", "_started",
    )  # fmt: skip

    def __init__(self, hold_time: float, profile: Profile, wait: float, now: float) -> None:
        # An early head costs the client the status on which it retries. Only a long wait needs one.
        early = min(EARLY_HEADERS_AFTER, profile.silence_limit)
        self._head_after = early if profile.takes_early_headers and wait > early else math.inf
        self._hold_time = hold_time
        self._profile = profile
        self._started = self._last_sent = self._last_echo = self._last_content = self._hold_since = now
        self._accepted = self._retrying = False

    def note_content(self, now: float) -> None:
        self._last_sent = self._last_content = now

    def note_sent(self, now: float) -> None:
        self._last_sent = now

    def note_echo(self, now: float) -> None:
        """It does not put off the next keep-alive, since some clients' timers count only events."""
        self._last_echo = now

    def note_accepted(self) -> None:
        """An upstream has answered 2xx, so a stream's head may leave."""
        self._accepted = True

    def note_retry(self) -> None:
        self._retrying = True

    def restart_hold(self, now: float) -> None:
        """The time so far was spent waiting for an attempt, and not in holding one."""
        self._hold_since = now

    def excuse(self, seconds: float) -> None:
        """The machine has slept."""
        self._started += seconds
        self._last_content += seconds
        self._hold_since += seconds

    @property
    def accepted(self) -> bool:
        return self._accepted

    @property
    def interval(self) -> float:
        """Between keep-alives."""
        return min(KEEPALIVE_EVERY, self._profile.silence_limit / 2)

    @property
    def echo_delay(self) -> float:
        """Leaves time for the output that usually follows at once, and makes an echo needless."""
        return min(_ECHO_DELAY, self.interval, self._profile.head_limit / 20)

    @property
    def shortest(self) -> float:
        return min(self.interval, self._hold_time)

    @property
    def hold_until(self) -> float:
        """`limits.hold_time`, or sooner if the client would give up first."""
        by_setting = max(self._last_content, self._hold_since) + self._hold_time
        return min(by_setting, self._last_content + _BEFORE_THE_CLIENTS_LIMIT * self._profile.keepalive_limit)

    def open_envelope_at(self, holds_content: bool) -> float:
        """Until then Responses has only comments, which timers of events ignore. An opening fixes the id."""
        is_early = holds_content or self._profile.counts_only_events
        return self._started + min(OPEN_ENVELOPE_AFTER, _OPEN_ENVELOPE_EARLY if is_early else math.inf)

    def patience_ends(self, has_head: bool) -> float:
        """Soon after this, a client that names its time-out gives up, unless it is sent something."""
        for_the_head = math.inf if has_head else self._started + self._profile.head_limit
        return min(max(self._last_sent, self._last_echo) + self._profile.silence_limit, for_the_head)

    def echo_at(self, provider_heard: float, can_wait: bool = False) -> float:
        last = max(self._last_sent, self._last_echo)
        if provider_heard <= last:
            return math.inf
        names_its_limit = self._profile.silence_limit < math.inf
        pause = self.interval if can_wait or names_its_limit else min(ECHO_AFTER, self.interval)
        return last + min(pause, self._profile.head_limit / 2)

    def keepalive_at(self, retry_possible: bool, provider_heard: float, status_due: bool = False) -> float:
        if not retry_possible and provider_heard <= self._last_sent:
            return math.inf  # hiding a silence that we can do nothing about would disarm the client's timers
        due = self._last_sent + self.interval
        if self._accepted and not status_due:
            return due
        return max(due, self._started + self._head_after) if self._retrying else math.inf
