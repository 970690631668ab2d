"""The ways an attempt ends without an answer, and the reasons a request is given up."""

from enum import StrEnum

import msgspec


class Cause(StrEnum):
    """How the failure showed. Whether a retry is safe depends on rule.py's exposure instead."""

    CONNECT = "connect"
    TLS = "tls"
    PROXY = "proxy"
    STALE_CONNECTION = "stale_connection"
    RESET = "reset"
    FIN = "fin"
    EARLY_END = "early_end"
    MALFORMED = "malformed"
    OVERSIZE = "oversize"
    STATUS = "status"
    IN_BAND = "in_band"
    IDLE = "idle"
    SILENCE = "silence"
    PROGRESS = "progress"
    FIRST_OUTPUT = "first_output"
    # These end properly, and are failures all the same: see ending.py.
    PROVIDER_FAILURE = "provider_failure"
    MODEL_FAILURE = "model_failure"
    BROKEN_CALL = "broken_call"
    NO_ANSWER = "no_answer"


LOST_CONNECTIONS = frozenset({Cause.CONNECT, Cause.RESET, Cause.FIN})
BREAKS = frozenset({Cause.RESET, Cause.FIN, Cause.EARLY_END})
OUT_OF_FILES = "TooManyOpenFiles"
"""The code of a failure to connect that is our own."""
NAME_NOT_RESOLVED = "NameNotResolved"
STALLS = frozenset({Cause.IDLE, Cause.SILENCE, Cause.PROGRESS, Cause.FIRST_OUTPUT})
FLAWS = frozenset({Cause.MODEL_FAILURE, Cause.BROKEN_CALL, Cause.NO_ANSWER})


class Phase(StrEnum):
    """What the provider was doing."""

    CONNECTING = "connecting"
    WAITING = "waiting"
    THINKING = "thinking"
    TEXT = "text"
    TOOL = "tool"
    PROVIDER_TOOL = "provider_tool"
    BODY = "body"  # of an answer that is not a stream


class Verdict(StrEnum):
    TRANSIENT = "transient"
    RATE_LIMITED = "rate_limited"  # transient, but the caller's own affair
    UNCERTAIN = "uncertain"  # retried as a regeneration, and else shown as it came
    CONTEXT_LENGTH = "context_length"
    QUOTA = "quota"
    AUTH = "auth"
    DUPLICATE = "duplicate"  # an earlier attempt has taken what can be asked for only once
    POLICY = "policy"
    PERMANENT = "permanent"
    # The provider refuses the conversation for its shape.
    FOREIGN_THINKING = "foreign_thinking"  # another account or model signed it, or it was modified
    LONE_REASONING = "lone_reasoning"
    LOST_REASONING = "lost_reasoning"  # the request names reasoning that the provider has not stored
    MISSING_RESULT = "missing_result"
    STRAY_RESULT = "stray_result"
    EMPTY_TEXT = "empty_text"
    BAD_ARGUMENTS = "bad_arguments"


FLAWED_HISTORY = frozenset(
    {
        Verdict.FOREIGN_THINKING,
        Verdict.LONE_REASONING,
        Verdict.LOST_REASONING,
        Verdict.MISSING_RESULT,
        Verdict.STRAY_RESULT,
        Verdict.EMPTY_TEXT,
        Verdict.BAD_ARGUMENTS,
    }
)
"""The refusals that a repair of the conversation may mend."""


class Hint(StrEnum):
    RETRY_AFTER = "retry_after"  # the only place where an SDK looks
    BODY = "body"
    REFILL = "refill"  # of some limit in the headers, which may not be the one that refused


class Failure(msgspec.Struct, frozen=True):
    cause: Cause
    verdict: Verdict = Verdict.TRANSIENT
    status: int | None = None
    """The HTTP status, or the one that an in-band error names."""
    code: str | None = None
    """The provider's name for the error; safe to log."""
    message: str = ""
    """The provider's words, which can quote a prompt or a key: for the client only."""
    retry_after: float | None = None
    renews: bool = False
    """Whether it is a usage limit that is known to end at `retry_after`."""
    names: tuple[str, ...] = ()
    """All of the provider's names and numbers for the error, in lower case."""
    turned_away: bool = False
    """Whether its status shows that the provider itself declined to start."""
    after_silence: bool = False
    """Whether the upstream had been silent for long before it."""
    after_provider_tool: bool = False
    """Whether the message that it spoils shows that the provider ran a tool. A stream says so itself."""
    hint: Hint = Hint.BODY
    """Where `retry_after` stood."""

    @property
    def timed_out(self) -> bool:
        """Whether it was one of our timers that noticed."""
        return self.cause in STALLS

    @property
    def stalled(self) -> bool:
        return self.timed_out or self.after_silence

    @property
    def about_the_credential(self) -> bool:
        return self.verdict in (Verdict.RATE_LIMITED, Verdict.QUOTA, Verdict.AUTH)

    @property
    def transient(self) -> bool:
        return self.verdict in (Verdict.TRANSIENT, Verdict.RATE_LIMITED)

    @property
    def is_refusal(self) -> bool:
        """Whether the provider has said no for good."""
        return self.cause in (Cause.STATUS, Cause.IN_BAND) and not self.transient

    @property
    def passes_as_it_came(self) -> bool:
        """Whether it is the model's mistake, which the client must handle if no retry mends it."""
        return self.cause in FLAWS

    @property
    def providers_fault(self) -> bool:
        """Whether it says anything about the upstream's health."""
        if self.cause is Cause.STALE_CONNECTION or self.passes_as_it_came or 400 <= (self.status or 0) < 500:
            return False
        return self.verdict is Verdict.TRANSIENT and self.code != OUT_OF_FILES

    @property
    def never_started(self) -> bool:
        """Whether the provider provably did no work."""
        return self.turned_away or self.cause in (Cause.CONNECT, Cause.TLS, Cause.PROXY)


class Reason(StrEnum):
    """Why a request is not re-issued."""

    PERMANENT = "permanent"
    COMMITTED = "committed"
    PROVIDER_TOOL = "provider_tool"
    SIDE_EFFECTS = "side_effects"
    ATTEMPTS = "attempts"
    REGENERATIONS = "regenerations"
    WAIT = "wait"
    GATEWAY_CLOCK = "gateway_clock"
    CLIENTS_REMEDY = "clients_remedy"
    SOCKET_STATE = "socket_state"
    SIGNATURE = "signature"
    NOT_KEPT = "not_kept"
    SHUTDOWN = "shutdown"
    INTERNAL = "internal"
    # Only in records that earlier releases have stored.
    SEALED = "sealed"
    BUDGET = "budget"
    BREAKER = "breaker"


BUDGETS = frozenset({Reason.ATTEMPTS, Reason.REGENERATIONS, Reason.WAIT, Reason.GATEWAY_CLOCK})
"""After a request is given up for one of these, the client's repeat of it gets only its first attempt."""
STORED_ONLY = frozenset({Reason.SEALED, Reason.BUDGET, Reason.BREAKER})


class Problem(msgspec.Struct, frozen=True):
    """An error for the client, which a dialect puts in its own shape."""

    status: int
    message: str
    code: str | None = None
    overload: bool = True
    """Whether a 5xx may be called one. Some clients quit at their third overload, but not at other errors."""
