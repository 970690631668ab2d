"""The one decision: whether a failed attempt gets another, and with which remedy, where and when."""

import math

import msgspec

from unbroken.recovery import chain
from unbroken.recovery.context import Effects, TurnContext
from unbroken.recovery.failures import Reason
from unbroken.recovery.history import History, Setback, Standing
from unbroken.recovery.rule import COSTS, RULE, Exposure, Remedy, Trouble

_CLOCK_STEP = 0.002  # event loops keep time in milliseconds
_LATE_WAKE = 1.0  # a last try that was timed for the deadline itself would miss it
_SDKS_RETRIES = 2
_SDKS_PAUSE = 0.75
_BLIP = 1.0  # our first retries are quicker than those, so more of them fit in the same time
_WORTH_WAITING = 2.0  # rather than move on, and lose the model and the prompt's cache


class Retry(msgspec.Struct, frozen=True):
    remedy: Remedy
    upstream: int
    at: float
    rationed: bool = False
    """Whether it draws on the allowance that the caller's requests share."""
    held_back: bool = False
    """Whether a breaker or that allowance delays it, so that good news would let it go sooner."""

    def is_due(self, now: float) -> bool:
        return self.at <= now + _CLOCK_STEP


class GiveUp(msgspec.Struct, frozen=True):
    reason: Reason


def decide(history: History, exposure: Exposure, context: TurnContext, now: float) -> Retry | GiveUp:
    """It changes nothing, so it can also be asked about a failure that has not happened."""
    last, remedy = history.last, RULE[exposure]
    assert last is not None
    if last.trouble is Trouble.FINAL:
        return GiveUp(Reason.PERMANENT)
    if context.effects is not Effects.NONE and not (last.failure.never_started or remedy is Remedy.REATTACH):
        return GiveUp(Reason.SIDE_EFFECTS)
    if isinstance(remedy, Reason):
        return GiveUp(remedy)
    if not context.repeatable:
        return GiveUp(Reason.SOCKET_STATE if context.over_socket else Reason.NOT_KEPT)
    order = chain.preference(history, remedy, context)
    if not order or history.repeats_itself:
        return GiveUp(_dead_end(history, remedy))
    if reason := _spent_budget(history, last, context):
        return GiveUp(reason)
    return _choose(order, history, remedy, context, now)


def _dead_end(history: History, remedy: Remedy) -> Reason:
    if Trouble.GATEWAY_CLOCK in history.times:
        return Reason.GATEWAY_CLOCK
    return Reason.COMMITTED if remedy is Remedy.CONTINUE else Reason.PERMANENT


def _spent_budget(history: History, last: Setback, context: TurnContext) -> Reason | None:
    """Each budget stops only the troubles that spend it. `_option` looks after the wait."""
    cost, spent, retry = COSTS[last.trouble], history.spent, context.policy.retry
    if spent.exhausted and (cost.wait or cost.attempts) and chain.has_tried_primary(history, context):
        return spent.exhausted
    if cost.regenerations and spent.regenerations > retry.regenerations:
        return Reason.REGENERATIONS
    if cost.attempts and spent.attempts >= retry.attempts:
        return Reason.ATTEMPTS
    return None


def _choose(
    order: list[int], history: History, remedy: Remedy, context: TurnContext, now: float
) -> Retry | GiveUp:
    """The best upstream that is ready soon, or else the one that is ready first."""
    last, reason = history.last, _reason_not_to_wait(history, remedy, context)
    assert last is not None
    if reason:
        order = [index for index in order if index not in history.standings]
    options = [option for index in order if (option := _option(index, history, remedy, context, now))]
    for option in options:
        broken = chain.open_until(option.upstream, history, context) > now
        if option.at <= max(last.ended + _WORTH_WAITING, now) and not broken:
            return option
    if options:
        return min(options, key=lambda option: option.at)
    expires_first = context.deadline - _LATE_WAKE < max(_wait_ends(history, context), now)
    return GiveUp(reason or (Reason.SIGNATURE if expires_first else Reason.WAIT))


def _reason_not_to_wait(history: History, remedy: Remedy, context: TurnContext) -> Reason | None:
    """Waiting would delay what the client has directly: a flawed answer, or a remedy of its own."""
    last = history.last
    if last is None or not COSTS[last.trouble].wait:
        return None
    if history.has_flawed_answer:
        return Reason.PERMANENT
    has_no_text = remedy in (Remedy.REISSUE, Remedy.SEAL)  # after text, a client stops at any error
    streams_fail = last.trouble is Trouble.BAD_STREAM and history.times[last.trouble] > 1  # once is a cut
    has_a_remedy = streams_fail or last.failure in context.profile.own_remedies
    return Reason.CLIENTS_REMEDY if has_no_text and has_a_remedy else None


def _failed_at(history: History) -> float:
    """The latest failure's time, moved on by any sleep since."""
    assert history.last is not None
    return history.last.ended if history.spent.waiting_since is None else history.spent.waiting_since


def _wait_ends(history: History, context: TurnContext) -> float:
    return _failed_at(history) + context.wait - history.spent.waited


def _option(
    upstream: int, history: History, remedy: Remedy, context: TurnContext, now: float
) -> Retry | None:
    """The earliest attempt at one upstream. None if that would come after the wait."""
    standing, last = history.standings.get(upstream), history.last
    assert last is not None
    wait_ends = min(_wait_ends(history, context), context.deadline - _LATE_WAKE)
    open_until = chain.open_until(upstream, history, context)
    if now > context.deadline:
        return None
    if upstream == last.upstream and not last.counts_against_upstream:
        return Retry(remedy, upstream, now)
    if standing is None:
        return Retry(remedy, upstream, min(open_until, wait_ends), held_back=True)
    if standing.asked_until > wait_ends:
        return None
    at = chain.pause_until(standing, context.policy.retry)
    if not COSTS[standing.last.trouble].wait:
        return Retry(remedy, upstream, at)

    # If the retry fails as slowly, that must still be within the wait. One quick failure always gets one.
    is_slow = standing.failures > 1 or standing.last.failure.after_silence
    latest = wait_ends - (standing.last.age if is_slow else 0.0)
    if latest <= _failed_at(history) or latest < standing.asked_until:
        return None
    rationed = standing.streak > 1 and not standing.last.failure.retry_after
    spared_until = context.health.allowance_at(upstream, chain.spared_until(standing, history.spent))
    held_until = max(open_until, spared_until * rationed)
    held_until = min(held_until, _own_retry_at(standing, history))
    at_the_latest = min(max(at, held_until), latest)  # being held back never costs the last try
    return Retry(remedy, upstream, at_the_latest, rationed, held_back=held_until > at)


def _own_retry_at(standing: Standing, history: History) -> float:
    """When an SDK would retry by itself, if it still would. Nothing holds ours back for longer."""
    is_early = standing.failures <= _SDKS_RETRIES or history.spent.waited < _BLIP
    last = standing.last
    return last.ended + _SDKS_PAUSE if is_early and last.failure.providers_fault else math.inf
