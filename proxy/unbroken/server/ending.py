"""How a turn ends for the client, and which of its failures the client is told about."""

import math

import msgspec

from unbroken.recovery.explain import explain
from unbroken.recovery.failures import Cause, Failure, Phase, Problem, Reason, Verdict
from unbroken.server.attempt import Run
from unbroken.server.routing import advice_for_404
from unbroken.server.streaming import StreamRelay
from unbroken.server.whole import WholeRelay
from unbroken.telemetry.record import Attempt, Outcome, Record
from unbroken.transport.outlet import Outlet
from unbroken.upstreams.outbound import Call


class Setback(msgspec.Struct):
    failure: Failure
    attempt: Attempt
    whole: WholeRelay | None
    first: bool
    """Whether it came from the first upstream."""


class Ending:
    def __init__(self, call: Call, outlet: Outlet, record: Record, relay: StreamRelay | None) -> None:
        self._call = call
        self._outlet = outlet
        self._record = record
        self._relay = relay
        self._of_first: Setback | None = None
        self._shown: Setback | None = None
        self._latest: Setback | None = None
        self.retry_after: int | None = None

    def note(self, setback: Setback, secondary: bool) -> None:
        """A `secondary` error is shown only if the model refused the request and nothing came before."""
        self._latest = setback
        too_long = self._of_first and self._of_first.failure.verdict is Verdict.CONTEXT_LENGTH
        if too_long and setback.attempt.first_output is None and not secondary:
            self._shown = self._of_first  # the agent can compact, but no retry mends a fallback that is down
        elif not secondary:
            self._shown = setback
            self._of_first = setback if setback.first else self._of_first
        elif not setback.attempt.continuation:
            refusal = setback if setback.failure.verdict is Verdict.POLICY else None
            self._shown = self._of_first or self._shown or refusal

    def note_success(self) -> None:
        record = self._record
        survived = any(a.cause not in (None, Cause.STALE_CONNECTION) for a in record.attempts)
        record.outcome = Outcome.RECOVERED if survived else Outcome.OK
        record.upstream = record.attempts[-1].upstream

    async def succeed(self, run: Run | None) -> None:
        self.note_success()
        whole = run.relay if run and isinstance(run.relay, WholeRelay) else None
        if whole:
            self._record.usage = whole.usage
        if whole and whole.delivered_error:
            self._record.outcome = Outcome.PROVIDER_ERROR
        if whole and not whole.live:
            await self._outlet.answer(whole.status, whole.headers, whole.body)
        else:
            await self._outlet.finish()

    async def give_up(self, reason: Reason) -> None:
        shown = None if reason in (Reason.SHUTDOWN, Reason.INTERNAL) else self._shown
        if reason is Reason.PERMANENT and self._latest and self._latest.attempt.continuation:
            reason = Reason.COMMITTED
        permanent = (
            shown and shown.failure.cause in (Cause.STATUS, Cause.IN_BAND) and not shown.failure.transient
        )
        self._record.outcome = Outcome.PROVIDER_ERROR if permanent else Outcome.FAILED
        self._record.reason = reason

        stream = self._relay and self._relay.stream
        phase = (shown and shown.attempt.phase) or Phase.WAITING
        problem = explain(reason, shown.failure if shown else None, phase, stream.delivered if stream else 0)
        relayed_raw = self._latest and self._latest.whole and self._latest.whole.live
        if self._relay and stream and stream.refused and shown and shown is self._latest:
            self._relay.send_last(stream.refuse())
        elif self._outlet.status is None:
            return await self._answer(shown, problem)
        elif self._relay and stream and not relayed_raw:
            self._relay.send_last(stream.fail(problem))
        elif self._call.dialect and not relayed_raw:  # only white space has left
            self._outlet.send(self._call.dialect.error_response(problem)[1])
        return await self._outlet.abort()

    async def _answer(self, shown: Setback | None, problem: Problem) -> None:
        """Nothing has left yet, so the client can have a real status."""
        call = self._call
        headers = {"Unbroken-Attempts": str(len(self._record.attempts))}
        if shown and shown.whole and shown.whole.intact:
            whole, path = shown.whole, call.route.upstreams[0].base_path + call.path
            advice = (
                advice_for_404(path, shown.failure.message.encode(errors="replace"))
                if whole.status == 404
                else None
            )
            if advice is None:
                whole.headers.update(headers)
                return await self._outlet.answer(whole.status, whole.headers, whole.body)
            problem = Problem(
                404, f'unbroken: {advice} It said: "{shown.failure.message}"', shown.failure.code
            )

        if retry_after := self.retry_after or (shown and shown.failure.retry_after):
            headers["Retry-After"] = str(math.ceil(retry_after))
        if call.facts.side_effects:
            headers["x-should-retry"] = "false"
        return await self._outlet.complain(call.dialect, problem, headers)
