"""Which row of the table of costs a failed attempt falls under."""

import math

from msgspec.structs import replace

from unbroken.recovery import chain
from unbroken.recovery.attempt import Attempt
from unbroken.recovery.context import TurnContext
from unbroken.recovery.failures import NAME_NOT_RESOLVED, Cause, Failure, Hint, Verdict
from unbroken.recovery.history import History, Setback, Standing
from unbroken.recovery.rule import Trouble
from unbroken.recovery.verdicts import reconsider

_SHORTEST_CLOCK = 20.0
_SAME_AGE = {2: {"abs_tol": 0.5, "rel_tol": 0.01}, 3: {"abs_tol": 3.0, "rel_tol": 0.05}}
"""By the number of cuts in a row. Connecting and uploading blur an age, and more cuts are less often luck."""


def setback_of(
    attempt: Attempt, failure: Failure, history: History, context: TurnContext, now: float
) -> Setback:
    produced = attempt.produced or failure.verdict is Verdict.UNCERTAIN
    failure = reconsider(failure, context.policy.retry_on, attempt.silence(now))
    if failure.renews and (failure.retry_after or 0.0) <= context.wait - history.spent.waited:
        failure = replace(failure, verdict=Verdict.RATE_LIMITED)
    setback = Setback(
        attempt.order.upstream, Trouble.FINAL, failure, attempt.started, now, produced, context.random()
    )
    if _names_a_time_in_vain(failure, context, context.wait - history.spent.waited):
        setback = replace(setback, longest_pause=_doubled(history.standings.get(setback.upstream)))
    if attempt.forbids_retry:
        return setback
    if not failure.transient or _is_mistyped(setback, context):
        return replace(setback, trouble=_lasting(attempt, setback, history, context))
    trouble = _excused(attempt, setback, history, context) or _passing(attempt, setback, history, context)
    return replace(setback, trouble=trouble)


def _names_a_time_in_vain(failure: Failure, context: TurnContext, wait_left: float) -> bool:
    """The client would ask again within seconds. So do we, and only then come up to that time."""
    is_unheeded = (failure.status or 0) >= 500 and not context.profile.heeds_servers_pauses
    return (is_unheeded or failure.hint is Hint.REFILL) and (failure.retry_after or math.inf) <= wait_left


def _doubled(standing: Standing | None) -> float:
    """Other upstreams' failures, and those that named no time, do not lengthen it."""
    before = standing.last.longest_pause if standing else math.inf
    return 2 * before if before < math.inf else 1.0


def _lasting(attempt: Attempt, setback: Setback, history: History, context: TurnContext) -> Trouble:
    failure = setback.failure
    if failure.verdict is Verdict.POLICY or failure.cause is Cause.OVERSIZE:
        return Trouble.FINAL
    if attempt.order.prefill:
        return Trouble.REFUSAL if failure.is_refusal else Trouble.BAD_JOIN
    too_large_for_this_key = failure.verdict is Verdict.CONTEXT_LENGTH and failure.status == 429
    only_here = (
        failure.cause in (Cause.CONNECT, Cause.TLS, Cause.PROXY)
        or too_large_for_this_key
        or failure.verdict in context.policy.fallback_on
        or chain.other_keys(setback, history, context)
        or not chain.applies_to_primary(setback, history, context)
    )
    return Trouble.REFUSAL if only_here else Trouble.FINAL


def _excused(attempt: Attempt, setback: Setback, history: History, context: TurnContext) -> Trouble | None:
    """The passing troubles that spend nothing."""
    if setback.failure.cause is Cause.STALE_CONNECTION:
        return Trouble.STALE_CONNECTION
    if attempt.advanced_its_prefill or attempt.advanced_its_job:
        return Trouble.ADVANCE
    if context.health.slept_through(setback.failure):
        return Trouble.SLEEP
    if any(key not in history.standings for key in chain.other_keys(setback, history, context)):
        return Trouble.NEXT_KEY
    return Trouble.LOST_NETWORK if _is_lost_network(setback, history, context) else None


def _passing(attempt: Attempt, setback: Setback, history: History, context: TurnContext) -> Trouble:
    failure, before = setback.failure, history.standings.get(setback.upstream)
    if failure.passes_as_it_came:
        return Trouble.FLAW
    cuts = (setback, *before.recent) if before else ()
    if any(_shows_a_clock(cuts[:count], context.streaming) for count in range(2, len(cuts) + 1)):
        return Trouble.GATEWAY_CLOCK
    if setback.produced:
        return Trouble.CUT
    if failure.verdict is Verdict.RATE_LIMITED:
        return Trouble.RATE_LIMIT
    if attempt.may_work_unstreamed(failure) or _may_work_over_http(attempt, failure, context):
        return Trouble.BAD_STREAM
    # An error status is an outage however late it comes. A silence that a break ends is a stall.
    stalled = failure.timed_out or (failure.after_silence and not (attempt.is_error or failure.never_started))
    return Trouble.EARLY_STALL if stalled else Trouble.OUTAGE


def _may_work_over_http(attempt: Attempt, failure: Failure, context: TurnContext) -> bool:
    """A socket was lost before any output, and its client has HTTP to go to."""
    on_a_socket = context.over_socket and not attempt.order.upstream
    return on_a_socket and context.profile.gives_up_sockets and failure.cause in (Cause.FIN, Cause.RESET)


def _is_mistyped(setback: Setback, context: TurnContext) -> bool:
    return setback.failure.code == NAME_NOT_RESOLVED and not context.health.has_answered(setback.upstream)


def _is_lost_network(setback: Setback, history: History, context: TurnContext) -> bool:
    """The first upstream is out of reach. A fallback's failures meanwhile change nothing about that."""
    # After a flawed ending there is an answer, which the client would have had directly.
    if not context.profile.retries_connect_forever or setback.produced or history.has_flawed_answer:
        return False
    latest = [standing.last for standing in history.standings.values() if not standing.ruled_out]
    at_primary = [each for each in (*latest, setback) if chain.is_primary(each.upstream, context)]
    newest = max(reversed(at_primary), key=lambda each: each.ended, default=None)
    return newest is not None and newest.failure.cause is Cause.CONNECT


def _shows_a_clock(cuts: tuple[Setback, ...], streaming: bool) -> bool:
    """Before a stream's output, errors at one age are only a slow outage."""
    ages = [each.age for each in cuts]
    return math.isclose(min(ages), max(ages), **_SAME_AGE[len(cuts)]) and all(
        each.age >= _SHORTEST_CLOCK
        and (each.produced or not streaming)
        and not (each.failure.timed_out or each.failure.never_started or each.failure.passes_as_it_came)
        for each in cuts
    )
