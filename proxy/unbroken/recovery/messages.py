"""What a turn is told (`News`, in the past tense), and what it asks for (`Command`, in the imperative)."""

from msgspec import Struct
from multidict import CIMultiDict

from unbroken.recovery.failures import Cause, Failure, Reason
from unbroken.recovery.roles import Prefill

Headers = CIMultiDict[str]


class Started(Struct):
    pass


class Answered(Struct):
    attempt: int
    status: int
    headers: Headers
    unix_time: float = 0.0


class Unanswered(Struct):
    attempt: int
    failure: Failure
    connected: bool = False


class Ended(Struct):
    """An answer's bytes have stopped: cleanly, if there is no `cut`."""

    attempt: int
    cut: Cause | None = None


class Woke(Struct):
    pass


class Slept(Struct):
    seconds: float


class ClientFellBehind(Struct):
    pass


class ClientCaughtUp(Struct):
    pass


class ClientLeft(Struct):
    pass


class Interrupted(Struct):
    reason: Reason


News = (
    Started
    | Answered
    | Unanswered
    | Ended
    | Woke
    | Slept
    | ClientFellBehind
    | ClientCaughtUp
    | ClientLeft
    | Interrupted
)


class Request(Struct):
    attempt: int
    upstream: int
    prefill: Prefill | None = None
    fresh_connection: bool = False


class Cancel(Struct):
    attempt: int


class SendHead(Struct):
    status: int
    headers: Headers


class Send(Struct):
    data: bytes


class WakeAt(Struct):
    """Replaces the earlier one."""

    time: float


class WatchBreaker(Struct):
    """Wake the turn when this upstream's breaker changes."""

    upstream: int


class Remember(Struct):
    """Where the response that the client knows by `clients_id` is stored."""

    clients_id: str
    real_id: str
    mark: str


class Announce(Struct):
    """The report has a new stage."""


class Finish(Struct):
    success: bool


class Abort(Struct):
    """End in a way that no client can take for success."""

    reset: bool = True
    """Otherwise the connection is closed in the middle of the body."""


Command = Request | Cancel | SendHead | Send | WakeAt | WatchBreaker | Remember | Announce | Finish | Abort
