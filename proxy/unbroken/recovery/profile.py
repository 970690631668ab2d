"""What a client can do by itself. The defaults suit a client that we have never seen."""

import math

import msgspec

from unbroken.recovery.failures import Cause, Failure, Hint, Verdict
from unbroken.recovery.policy import Seal
from unbroken.recovery.rungs import Rung

UNKNOWN_CLIENTS_WAIT = 45.0
"""Short, because such a client may have a fallback of its own."""
AGENTS_WAIT = 900.0


class Errors(msgspec.Struct, frozen=True):
    """A set of providers' errors. One that matches any field is in it."""

    statuses: frozenset[int] = frozenset()
    verdicts: frozenset[Verdict] = frozenset()
    causes: frozenset[Cause] = frozenset()
    names: frozenset[str] = frozenset()
    """The provider's own names for them, in lower case."""
    words: tuple[str, ...] = ()
    """Parts of their messages, in lower case."""
    pause_over: float = math.inf
    """Those that ask for a longer pause than this."""
    header_over: float = math.inf
    """The same, if they ask in `Retry-After`."""
    longest_pause: float = math.inf
    """`statuses` count only for those that ask for no longer a pause than this."""

    def __contains__(self, failure: Failure) -> bool:
        named = not self.names.isdisjoint(failure.names)
        worded = any(part in failure.message.lower() for part in self.words)
        pause = failure.retry_after or 0.0
        by_status = failure.status in self.statuses and pause <= self.longest_pause
        by_kind = failure.verdict in self.verdicts or failure.cause in self.causes
        by_pause = pause > self.pause_over or (failure.hint is Hint.RETRY_AFTER and pause > self.header_over)
        return named or worded or by_status or by_kind or by_pause


class Profile(msgspec.Struct, frozen=True):
    wait: float = UNKNOWN_CLIENTS_WAIT
    """Its `retry.wait`, unless the user has set one."""
    seal: Seal = Seal.BLOCK
    """How cut thinking ends, unless the user has chosen."""
    rung: Rung | None = None
    """Under `hold: auto`: set if it takes text back, or shows none before the end."""
    own_remedies: Errors = Errors()
    """The errors on which it changes model or speed, or heals its history. They reach it at once."""
    does_without: bool = False
    """It goes on without an answer to this request, so a failure loses no turn."""
    heeds_servers_pauses: bool = True
    """If not, it retries a 5xx within seconds, whatever time that names."""
    retries_connect_forever: bool = False
    """It waits without limit for a lost network, so we do too."""
    takes_early_headers: bool = True
    """False if headers start a timer that only a response's own events reset."""
    takes_keepalives: bool = True
    """False if it fails on all that its API lets us put between events."""
    takes_empty_events: bool = True
    """False if it fails on a blank line that ends only a comment."""
    counts_only_events: bool = False
    """Its timers may ignore comments, so it gets events even before the answer's id is known."""
    silence_limit: float = math.inf
    """Soon after this many seconds without a byte, it gives up on a request."""
    head_limit: float = math.inf
    """The same, but only until it has a response's head."""
    stall_limit: float = math.inf
    """It asks again after this long a silence. Our keep-alives disarm that timer, so we take its place."""
    keepalive_limit: float = math.inf
    """It gives up after this many seconds of keep-alives alone."""
    moves_to_http: bool = False
    """If its WebSocket is closed and the next is refused, it quietly repeats the turn over HTTP."""
    gives_up_sockets: bool = False
    """After a WebSocket is lost before any output, it goes on over HTTP."""
    unstreamed_after: frozenset[Cause] = frozenset()
    """After a stream that fails in these ways, and has no text, it repeats the turn with no stream."""
    expects_no_ending: bool = False
    """Its user has said that this server's streams simply end."""
    acts_on_think_tags: bool = False
    """It may take what is in `<think>` for the answer, and after a reset drops it all and asks again."""
    repeats_after_reset: bool = False
    """It repeats a request after a reset and then acts on the status, as it would not on an error event."""
    reprints_after_reset: bool = False
    """At a reset it prints its own retry after the cut text. At a plain close it stops."""
