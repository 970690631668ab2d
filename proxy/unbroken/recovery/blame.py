"""Which of a turn's failures the client is told about, and in what form."""

import math

import msgspec

from unbroken.recovery.attempt import Attempt
from unbroken.recovery.delivery import Delivery, Sent
from unbroken.recovery.explain import explain
from unbroken.recovery.failures import RETRIED_ONCE, STALLS, Cause, Failure, Phase, Reason, Verdict
from unbroken.recovery.setting import Setting


class FailedAttempt(msgspec.Struct):
    attempt: Attempt
    failure: Failure


class Blame:
    """The latest is shown, but an upstream that we brought in must not hide what went wrong at first."""

    def __init__(self, setting: Setting, client: Delivery) -> None:
        self.shown: FailedAttempt | None = None
        self.latest: FailedAttempt | None = None
        self._of_first_upstream: FailedAttempt | None = None
        self._rejected_thinking: FailedAttempt | None = None
        self._flawed: Attempt | None = None
        self._causes: set[Cause] = set()
        self._setting = setting
        self._client = client

    @property
    def flawed_answer(self) -> Attempt | None:
        """The latest flawed ending, if nothing of a later attempt has left: a retry must not cost that."""
        flawed, sent = self._flawed, self._client.sent
        if flawed and flawed.stream:
            return flawed if flawed.stream.set_aside and sent is not Sent.BODY else None
        live = flawed and flawed.whole and flawed.whole.live
        return flawed if live or sent in (Sent.NOTHING, Sent.HEAD) else None

    def has_seen(self, failure: Failure) -> bool:
        """Whether it is a flaw that has had its one retry."""
        return failure.cause in self._causes & RETRIED_ONCE

    def note(self, attempt: Attempt, failure: Failure, on_fallback: bool) -> None:
        failed = self.latest = FailedAttempt(attempt, failure)
        first = self._of_first_upstream
        self._causes.add(failure.cause)
        if failure.passes_as_it_came:
            self._flawed = attempt
        if attempt.has_output:
            self._rejected_thinking = None
        elif failure.verdict is Verdict.FOREIGN_THINKING and not (on_fallback or attempt.prefill):
            self._rejected_thinking = self._rejected_thinking or failed
        if self._rejected_thinking:  # what followed was the answer to a request that we had changed
            self.shown = self._rejected_thinking
        elif failure.transient or not (on_fallback or attempt.prefill):
            # The agent can compact a prompt that is too long, but no retry mends a fallback that is down.
            too_long = first and first.failure.verdict is Verdict.CONTEXT_LENGTH
            self.shown = first if too_long and not attempt.has_output else failed
            self._of_first_upstream = first if on_fallback else self.shown
        elif not attempt.prefill:
            self.shown = first or self.shown or (failed if failure.verdict is Verdict.POLICY else None)

    def tell(
        self, reason: Reason, attempts: int, lifted_at: str | None, retry_after: float, now: float
    ) -> None:
        """End with the provider's own error where the client can still take it, and else with ours."""
        client, is_latest = self._client, self.shown is self.latest
        attempt, failure = (self.shown.attempt, self.shown.failure) if self.shown else (None, None)
        phase = (attempt and attempt.record.phase) or Phase.WAITING
        delivered = client.stream.splicer.delivered if client.stream else 0
        problem = explain(reason, failure, phase, delivered, lifted_at)
        headers = {"Unbroken-Attempts": str(attempts)}
        if attempt and attempt.stream and attempt.stream.refused and is_latest:
            return client.refuse(attempt.stream, now)
        from_provider = failure and failure.cause is not Cause.PROXY  # a 407 would be taken for ours
        if attempt and failure and from_provider and attempt.intact and client.can_take(attempt, is_latest):
            advice = self._setting.api.explain_404(failure) if attempt.status == 404 else None
            if advice is None:
                attempt.headers.update(headers)
                return client.finish(attempt, success=False)
            problem = advice
        if seconds := retry_after or (failure and failure.retry_after):
            headers["Retry-After"] = str(math.ceil(seconds))
        if self._setting.side_effects:
            headers["x-should-retry"] = "false"
        would_repeat = self._setting.policy.repeating_client and reason is Reason.COMMITTED
        retried_directly = failure is None or failure.cause is Cause.RESET or failure.cause in STALLS
        return client.fail(problem, headers, now, reset=retried_directly or not would_repeat)
