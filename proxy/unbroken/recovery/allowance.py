"""The retries that all requests to one upstream share, beyond each request's first."""

RESERVE = 10.0
REFILL_EVERY = 30.0
EARNED_BY_SUCCESS = 0.1
MOST = 100.0


class Allowance:
    """Successes earn retries, and the credit never expires, because streams last for minutes.

    Failures earn nothing, so an outage costs the provider twice its normal traffic and little more. Time
    alone refills a small reserve, for the user whose every request matters.
    """

    __slots__ = ("_credit", "_refilled_at")

    def __init__(self, now: float) -> None:
        self._credit = RESERVE
        self._refilled_at = now

    def earn(self) -> None:
        self._credit = min(self._credit + EARNED_BY_SUCCESS, MOST)

    def draw(self, now: float) -> bool:
        if self._credit < RESERVE:
            self._credit = min(self._credit + (now - self._refilled_at) / REFILL_EVERY, RESERVE)
        self._refilled_at = now
        if self._credit < 1:
            return False
        self._credit -= 1
        return True
