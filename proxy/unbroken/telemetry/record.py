"""What happened to one request. It holds no key, prompt or output, so it may go anywhere."""

import os
from enum import StrEnum

import msgspec

from unbroken.recovery.events import Usage
from unbroken.recovery.failures import Cause, Phase, Reason
from unbroken.recovery.rungs import Rung


def new_request_id() -> str:
    return f"ub_{os.urandom(10).hex()}"


class Outcome(StrEnum):
    OK = "ok"
    RECOVERED = "recovered"
    FAILED = "failed"  # a fault that could not be recovered, reported loudly
    PROVIDER_ERROR = "provider_error"  # a permanent error, passed on
    CLIENT_LEFT = "client_left"
    REJECTED = "rejected"  # by one of our limits or guards
    REPLAYED = "replayed"  # answered whole from another request's generation
    INTERRUPTED = "interrupted"  # its process died; only the journal can say so


class Rejection(StrEnum):
    BAD_REQUEST = "bad_request"
    UNKNOWN_ROUTE = "unknown_route"
    ACCESS_TOKEN = "access_token"
    HOST = "host"
    ORIGIN = "origin"
    REQUEST_SIZE = "request_size"
    REQUESTS_SIZE = "requests_size"
    JSON_DEPTH = "json_depth"
    CONCURRENT_REQUESTS = "concurrent_requests"
    CLIENT_TIMEOUT = "client_timeout"
    WEBSOCKET = "websocket"
    SHUTDOWN = "shutdown"
    IDEMPOTENCY_KEY = "idempotency_key"


class Stage(StrEnum):
    WAITING = "waiting"
    THINKING = "thinking"
    HOLDING = "holding"
    ANSWERING = "answering"
    BACKING_OFF = "backing_off"


class Attempt(msgspec.Struct, omit_defaults=True):
    """Times are seconds: `start` from the request's start, the others from the attempt's."""

    upstream: str
    start: float
    age: float = 0.0
    first_output: float | None = None
    status: int | None = None
    bytes: int = 0
    probe: bool = False
    continuation: bool = False
    cause: Cause | None = None
    """Set if it failed, and then so is `phase`."""
    phase: Phase | None = None
    code: str | None = None
    transient: bool = False
    retry_after: float | None = None
    """When the provider said that a retry could succeed."""
    retried: bool = False
    discarded: int = 0
    """Bytes of model output that were generated in vain."""


class Record(msgspec.Struct, omit_defaults=True):
    id: str
    time: float
    """Unix time of the request's start."""
    method: str
    route: str = ""
    dialect: str | None = None
    model: str = ""
    streaming: bool = False
    hold: str = ""
    rung: Rung | None = None
    """What `hold: auto` chose."""
    attempts: list[Attempt] = []
    stages: list[tuple[float, Stage]] = []
    outcome: Outcome | None = None
    reason: Reason | None = None
    """Why it was not re-issued."""
    rejection: Rejection | None = None
    status: int | None = None
    upstream: str | None = None
    """Who answered."""
    sealed: int = 0
    retracted: int = 0
    """How often the client was made to discard text that it had received."""
    hold_lifted: str | None = None
    """The limit that ended the hold."""
    usage: Usage | None = None
    duration: float = 0.0
    replay_of: str | None = None
    """The request whose generation answered this one, through an `Idempotency-Key`."""
    detached: float | None = None
    """When the client left a generation that went on without it."""
    capture: str | None = None
    """The SHA-256 of its captured bytes."""

    @property
    def cuts(self) -> list[Attempt]:
        """The attempts that failed in passing. A stale pooled connection is routine, and none of them."""
        return [a for a in self.attempts if a.transient and a.cause is not Cause.STALE_CONNECTION]


class Observer:
    """Hears about every request. These run on the event loop, so they must not block."""

    def started(self, record: Record, traceparent: str | None) -> None:
        """The request was accepted. A rejected one is only ever `finished`."""

    def advanced(self, record: Record) -> None:
        """Its stage changed."""

    def finished(self, record: Record) -> None: ...
