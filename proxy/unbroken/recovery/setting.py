"""What is passed in to a turn: its request, its API, and what all requests share."""

from collections.abc import Callable
from typing import Protocol

import msgspec

from unbroken.recovery.events import Usage
from unbroken.recovery.failures import Failure, Phase, Problem
from unbroken.recovery.memory import Pool
from unbroken.recovery.plan import Candidate
from unbroken.recovery.policy import Limits, Policy
from unbroken.recovery.stream import Stream


class Api(Protocol):
    """How to read the answers to one request."""

    known: bool
    content_type: str
    """Of its streams."""
    error_response: Callable[[Problem], tuple[dict[str, str], bytes]]
    explain_404: Callable[[Failure], Problem | None]

    @property
    def stream(self) -> Stream: ...

    def is_stream(self, content_type: str, start: bytes) -> bool:
        """By a 200's first bytes that are not white space; without any, what its label suggests."""

    def judge(self, content_type: str, body: bytes) -> tuple[Failure | None, Usage | None]:
        """Read a 200 that is no stream."""

    def is_json(self, body: bytes) -> bool: ...

    def apart(self) -> "Api":
        """The same, with a stream of its own that holds everything."""

    def marked(self, body: bytes, mark: str) -> tuple[bytes | None, list[str]]:
        """A fallback's whole answer with `mark` on its signatures, if it has any; and the ids in it."""


class Health(Protocol):
    """The breakers, allowances and habits of a request's upstreams."""

    def open_until(self, upstream: int) -> float: ...

    def probing(self, upstream: int) -> bool:
        """Whether another request is finding out if it is back."""

    def admit(self, attempt: int, upstream: int) -> bool:
        """Returns whether the attempt is a probe."""

    def accept(self, attempt: int) -> None: ...

    def settle(self, attempt: int, failure: Failure | None, whole: bool) -> None:
        """An attempt that neither failed nor was `whole` says nothing about its upstream."""

    def slept_through(self, failure: Failure) -> bool:
        """Whether it is a connection lost to the machine's sleep, and so nobody's fault."""

    def may_retry(self, upstream: int, failure: Failure) -> bool: ...

    def hedge_after(self, upstream: int, phase: Phase) -> float | None: ...

    def may_hedge(self, upstream: int) -> bool: ...


class Setting(msgspec.Struct, kw_only=True):
    policy: Policy
    limits: Limits
    candidates: list[Candidate]
    streaming: bool
    """Whether the client asked for a stream. What it gets follows from the answer's bytes."""
    side_effects: bool
    drop_thinking: Callable[[], bool]
    """Takes all signed thinking out of the attempts to come. Returns whether there was any."""
    api: Api
    health: Health
    held: Pool
    random: Callable[[], float]
