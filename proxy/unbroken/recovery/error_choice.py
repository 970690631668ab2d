"""Which of a turn's failures the client is told about. It arrives as it would have directly, where it can."""

import math

import msgspec

from unbroken.recovery.attempt import Attempt
from unbroken.recovery.context import TurnContext
from unbroken.recovery.delivery import Delivery, Sent
from unbroken.recovery.events import METADATA, PROVIDER_TOOL, TEXT, TOOL
from unbroken.recovery.explain import explain
from unbroken.recovery.failures import Cause, Failure, Phase, Problem, Reason, Verdict
from unbroken.recovery.history import Setback
from unbroken.recovery.rule import Trouble

_OUR_REASONS = (Reason.SHUTDOWN, Reason.INTERNAL)
_KEPT = TEXT | TOOL | PROVIDER_TOOL | METADATA
_WORDED = (Cause.STATUS, Cause.IN_BAND, Cause.PROXY, Cause.OVERSIZE)
"""With these and our timers there is an error to tell. Any other failure was only a break."""


class FailedAttempt(msgspec.Struct):
    attempt: Attempt
    failure: Failure


class ErrorChoice:
    """The first upstream's latest failure is shown. An attempt that we changed or moved must not hide it."""

    def __init__(self, context: TurnContext, client: Delivery) -> None:
        self._shown: FailedAttempt | None = None
        self._latest: FailedAttempt | None = None
        self._of_primary: FailedAttempt | None = None
        self._before_repair: FailedAttempt | None = None
        self._flawed: Attempt | None = None
        self._context = context
        self._client = client

    @property
    def flawed_answer(self) -> Attempt | None:
        """The latest flawed ending, if nothing of a later attempt has left: a retry must not cost that."""
        flawed, sent = self._flawed, self._client.sent
        if flawed and flawed.stream:
            return flawed if flawed.stream.set_aside and sent is not Sent.BODY else None
        live = flawed and flawed.body and flawed.body.live
        return flawed if live or sent in (Sent.NOTHING, Sent.HEAD) else None

    def refusal(self, reason: Reason) -> Verdict | None:
        """The kind of the permanent error that `tell` will give, if it is one."""
        shown = None if reason in _OUR_REASONS else self._shown
        return shown.failure.verdict if shown and shown.failure.is_refusal else None

    def note(self, attempt: Attempt, setback: Setback, applies_to_primary: bool) -> None:
        failed = self._latest = FailedAttempt(attempt, setback.failure)
        if setback.failure.passes_as_it_came:
            self._flawed = attempt
        if attempt.has_output:
            self._before_repair = None
        elif setback.trouble is Trouble.REPAIRED and applies_to_primary:
            self._before_repair = failed
        ours = attempt.order.prefill or attempt.order.place or setback.failure.verdict is Verdict.DUPLICATE
        # A key that was good for the attempt before has expired, and the client's repeat brings a new one.
        has_expired = setback.failure.status == 401 and self._context.profile.repeats_after_reset
        if has_expired and self._shown:  # its pause has been served
            for name in ("Retry-After", "Retry-After-Ms"):
                self._shown.attempt.headers.popall(name, None)
        if not ((ours or has_expired) and self._shown):  # directly, the client would have met only the cut
            self._shown = self._before_repair or self._choose(failed, applies_to_primary)

    def tell(self, reason: Reason, attempts: int, lifted_at: str | None, now: float) -> None:
        client, shown = self._client, None if reason in _OUR_REASONS else self._shown
        headers = {"Unbroken-Attempts": str(attempts)}
        if shown is None:
            return client.fail(explain(reason, None, Phase.WAITING), headers, now)
        attempt, failure = shown.attempt, shown.failure
        if attempt.stream and attempt.stream.has_own_error and self._is_latest_of_the_clients(shown):
            return client.refuse(attempt.stream, now)
        problem = self._context.api.explain_404(failure) if attempt.status == 404 else None
        from_provider = attempt.intact and failure.cause is not Cause.PROXY  # a 407 would be taken for ours
        if from_provider and problem is None and client.can_take(attempt, shown is self._latest):
            attempt.headers.update(headers)
            return client.finish(attempt, success=False)
        phase = attempt.record.phase or Phase.WAITING
        problem = problem or explain(reason, failure, phase, self._delivered, lifted_at)
        return self._fail(shown, reason, problem, headers, now)

    @property
    def _delivered(self) -> int:
        return self._client.stream.splicer.delivered if self._client.stream else 0

    def _is_latest_of_the_clients(self, shown: FailedAttempt) -> bool:
        """Whether only continuations have followed it."""
        return shown is self._latest or bool(self._latest and self._latest.attempt.order.prefill)

    def _has_begun_to_show(self, shown: FailedAttempt) -> bool:
        """Whether the held events are this attempt's, and the client can no longer be given a status."""
        return shown is self._latest and self._client.sent is Sent.EVENTS

    def _choose(self, failed: FailedAttempt, applies_to_primary: bool) -> FailedAttempt:
        """A fallback's failure is shown only if it cut an answer, or if there is no other."""
        if applies_to_primary:
            self._of_primary = failed
        elif not (failed.failure.transient and failed.attempt.has_output):
            return self._of_primary or self._shown or failed
        return failed

    def _fail(
        self, shown: FailedAttempt, reason: Reason, problem: Problem, headers: dict[str, str], now: float
    ) -> None:
        attempt, failure, context = shown.attempt, shown.failure, self._context
        if failure.retry_after:
            headers["Retry-After"] = str(math.ceil(failure.retry_after))
        unsafe = reason in (Reason.SIDE_EFFECTS, Reason.PROVIDER_TOOL)
        if attempt.forbids_retry or (unsafe and attempt.status == 200 and attempt.expects_events):
            headers["x-should-retry"] = "false"  # directly it had a 200's head, after which no SDK retries
        if reason is Reason.GATEWAY_CLOCK and attempt.stream and self._has_begun_to_show(shown):
            # A repeat would be cut there again. With what it has directly, an agent may go on in pieces.
            self._client.send_events(attempt.stream.lift(keep_calls=True), now)
        if attempt.may_work_unstreamed(failure) and not (unsafe or self._delivered & _KEPT):
            return self._client.end_early()  # at an error or a reset it would only ask for more streams
        would_reprint = context.profile.reprints_after_reset and reason is Reason.COMMITTED
        reset = failure.cause is Cause.RESET or failure.timed_out or not would_reprint
        return self._client.fail(problem, headers, now, self._is_worded(failure, reason), reset)

    def _is_worded(self, failure: Failure, reason: Reason) -> bool:
        """Whether a stream that has begun ends in an error event, and not in a bare break."""
        if self._context.hides_breaks():
            return True
        if failure.cause is Cause.STATUS and reason is Reason.PERMANENT:
            return not self._context.profile.repeats_after_reset  # its repeat gets the status itself
        return failure.cause in _WORDED or failure.timed_out
