"""What to do after a failed attempt: the request's budgets, its chain of upstreams, and backoff."""

import math
from collections.abc import Callable, Sequence
from operator import itemgetter

import msgspec
from msgspec.structs import replace

from unbroken.recovery.failures import STALLS, Cause, Failure, Reason, Verdict
from unbroken.recovery.policy import LONGEST_COOLDOWN, USUAL_WAIT, Policy, Retry, Timeouts
from unbroken.recovery.roles import Continue
from unbroken.recovery.rule import RULE, Exposure, Remedy, obstacle

CLOCK_STEP = 0.002
"""Event loops keep time in milliseconds, so a shorter wait is none."""
PATIENT_WAIT = 60.0
"""A `retry.wait` above this asks to ride out an outage, even as the only request that sees it."""
_MOST_JITTER = 10.0
_LONG_ENOUGH = 360.0  # as the default `timeouts.silence`
_GIVING_WAY = 0.01
_WORTH_WAITING = 2.0  # for a rate limit, rather than change the model and lose the prompt's cache


class Candidate(msgspec.Struct):
    """One upstream of the chain, and this request's history with it."""

    name: str
    mark: str = ""
    """What goes on a fallback's signatures, unless the first upstream can read them too."""
    timeouts: Timeouts = Timeouts()
    continues: Continue = Continue.NO
    hides_calls: bool = False
    """A silence after thinking or text may be a long call, of which it sends nothing until the end."""
    fallback: bool = False
    usable: bool = True
    pooled: bool = False
    """It is the first upstream, or the same under another key, and each has a key of its own."""
    resting: bool = False
    """Another request has found its credential limited, spent or revoked."""
    failures: int = 0
    stalls: int = 0
    ready_at: float = 0.0


def backoff(retry: Retry, failures: int, chance: float) -> float:
    """Doubling, with the upper half left to `chance` so that requests cut together come back apart."""
    ceiling = min(retry.backoff * 2.0 ** min(failures - 1, 32), retry.max_backoff)
    return ceiling * (1 + chance) / 2


class Plan:
    """Where and when the next attempt goes, and whether the budgets allow one."""

    def __init__(
        self,
        policy: Policy,
        candidates: Sequence[Candidate],
        side_effects: bool,
        random: Callable[[], float],
    ) -> None:
        self._policy = policy
        self._retry = policy.retry
        self._side_effects = side_effects
        self._random = random
        self._attempts = 0
        self._lost_to_outage = 0
        """Those of the attempts that a patient request has back for any other trouble."""
        self._wait_ends = math.inf
        """By the clock, whereas `wait_left` counts only the pauses between attempts."""
        self._regenerations = self._free_seals = 0
        self._probe_next = self._mended = False
        self._endless = False
        """No error of ours would make a tireless client wait for the network as long as it does by itself."""
        self._tireless = policy.tireless_client
        self._hedges_left = 1
        self.probing = False
        """Whether the current attempt is a probe, which `retry.attempts` does not count."""
        self.candidates = candidates
        self.first = self.current = next(
            index for index, candidate in enumerate(candidates) if candidate.usable
        )
        self.wait_left = USUAL_WAIT if policy.retry.wait is None else policy.retry.wait
        self._may_wait_long = self.wait_left > PATIENT_WAIT

    def speaks_for_first(self, failure: Failure) -> bool:
        """Whether the first upstream would say the same. Another key may only lack access to something."""
        others = self._other_keys(failure, spent_too=failure.verdict is Verdict.AUTH)
        if not failure.transient and any(key.failures for key in others):
            return False  # a dead key must not hide that a better one only has to be waited for
        same_but_for_the_key = self.candidates[self.current].pooled and failure.status not in (403, 404)
        return same_but_for_the_key or self.current == self.first

    def _usable(self, exposure: Exposure) -> list[int]:
        """The upstreams that may take the next attempt, from the current one on, and resting ones last."""
        order = [*range(self.current, len(self.candidates)), *range(self.current)]
        continuing = RULE[exposure] is Remedy.CONTINUE
        order = [
            i for i in order if self.candidates[i].usable and (self.candidates[i].continues or not continuing)
        ]
        if not all(self.candidates[i].resting or self.candidates[i].failures for i in order):
            order.sort(key=lambda i: self.candidates[i].resting)
        return order

    def choose(self, exposure: Exposure, now: float, open_until: Callable[[int], float]) -> tuple[int, float]:
        """The upstream for the next attempt, and the wait for it. An open breaker is passed over."""
        waits = {}
        for upstream in self._usable(exposure):
            candidate, closes_at = self.candidates[upstream], open_until(upstream)
            if closes_at > now:  # or requests that can only fail would take every probe
                closes_at += _GIVING_WAY * min(candidate.failures, self._retry.attempts)
            wait = waits[upstream] = max(candidate.ready_at, closes_at, now) - now
            if closes_at <= now and self.fits(wait):
                return upstream, wait
        return min(waits.items(), key=itemgetter(1))

    def fits(self, wait: float) -> bool:
        return wait <= max(self.wait_left, 0.0) + CLOCK_STEP

    def start(self, upstream: int, breaker_probe: bool) -> None:
        self.current, self.candidates[upstream].resting = upstream, False
        self.probing = breaker_probe or self._probe_next
        self._probe_next = False
        self._attempts += not self.probing

    def unsafe(self, exposure: Exposure, started: bool = True) -> Reason | None:
        return obstacle(exposure, self._side_effects and started, can_continue=bool(self._usable(exposure)))

    def forgive(self, exposure: Exposure, produced: bool) -> None:
        """Take an attempt off the budgets, because the machine's sleep ended it."""
        self._attempts -= not self.probing
        self._regenerations -= produced
        self._free_seals += produced and RULE[exposure] is Remedy.SEAL

    def slept(self, seconds: float) -> None:
        self._wait_ends += seconds

    def may_start_over(self, exposure: Exposure) -> bool:
        return not obstacle(exposure, self._side_effects, can_continue=False)

    def may_hedge(self, exposure: Exposure, sealed: int) -> bool:
        return (
            self._hedges_left > 0 and self.may_start_over(exposure) and not self.spent(exposure, True, sealed)
        )

    def mend(
        self, failure: Failure, exposure: Exposure, sealed: int, drop_thinking: Callable[[], bool]
    ) -> bool:
        """Whether the same upstream gets the request's one retry without the thinking that it rejected."""
        if failure.verdict is not Verdict.FOREIGN_THINKING or self._mended:
            return False
        if self.unsafe(exposure, started=not failure.never_started) or self.spent(exposure, False, sealed):
            return False
        self._mended = True
        return drop_thinking()

    def hedge(
        self, now: float, open_until: Callable[[int], float], allowed: Callable[[int], bool]
    ) -> int | None:
        """The upstream for the request's one hedge: the next that is ready, or else the same."""
        self._hedges_left -= 1
        others = [i for i in self._usable(Exposure.NOTHING) if not self.candidates[i].resting]
        order = sorted(others, key=self.current.__eq__)
        ready = [i for i in order if max(open_until(i), self.candidates[i].ready_at) <= now]
        if not (ready and allowed(self.current)):
            return None
        self._attempts += 1
        self._regenerations += 1
        return ready[0]

    def drop_hedge(self, upstream: int, failure: Failure | None, produced: bool, now: float) -> None:
        """One that wrote nothing leaves the request its retries. A time that it was told still holds."""
        self._attempts -= not produced
        self._regenerations -= not produced
        if failure and failure.retry_after:
            self.candidates[upstream].ready_at = now + failure.retry_after

    def spent(self, exposure: Exposure, produced: bool, sealed: int) -> Reason | None:
        """The budget, if any, that leaves no retry for a cut at this moment."""
        if RULE[exposure] is Remedy.SEAL and sealed >= self._retry.sealed + self._free_seals:
            return Reason.SEALED
        if produced and self._regenerations >= self._retry.regenerations:
            return Reason.REGENERATIONS
        if self._attempts - self._lost_to_outage >= self._retry.attempts:
            return Reason.ATTEMPTS
        return None

    def after(
        self,
        failure: Failure,
        exposure: Exposure,
        produced: bool,
        sealed: int,
        now: float,
        may_retry: Callable[[int], bool],
    ) -> Reason | None:
        """Plan the next attempt, or say why there is none. `may_retry` draws on a shared allowance."""
        if failure.cause is Cause.STALE_CONNECTION:
            self._attempts -= not self.probing
            return None
        if produced or failure.cause in STALLS:
            self._wait_ends = math.inf  # that time was no outage, and other budgets limit these
        self._wait_ends = min(self._wait_ends, now + self.wait_left)
        # A probe is free if it found the outage. Pauses would not limit those that take long to fail.
        too_slow = failure.cause in STALLS or (failure.after_silence and now > self._wait_ends)
        counted = too_slow or not (self.probing and failure.providers_fault)
        self._attempts += self.probing and counted
        if self._another_key_is_left(failure) and not self.candidates[self.current].failures:
            self._attempts -= 1  # or a pool could be no larger than `retry.attempts`
            counted = False
        if failure.renews and self.fits(failure.retry_after or 0.0):
            failure = replace(failure, verdict=Verdict.RATE_LIMITED)
        if not (failure.transient or self._may_pass_over(failure)):
            return Reason.PERMANENT
        at_first = self.current == self.first or self.candidates[self.current].pooled
        if produced or at_first:  # a fallback may just be switched off
            self._endless = self._tireless and failure.cause is Cause.CONNECT
        if self._endless:
            self.wait_left = max(self.wait_left, PATIENT_WAIT + self._retry.max_backoff)
        if reason := self.unsafe(exposure, started=not failure.never_started):
            return reason

        self.note(failure, now)
        order = self._preference(failure, exposure)
        if not order:
            return Reason.PERMANENT
        probe = self._endless or (self._patient(failure) and not (produced or too_slow))
        self._lost_to_outage += probe and counted
        used = self._attempts if probe else self._attempts - self._lost_to_outage
        reason = self.spent(exposure, produced, sealed)
        if not reason and used >= self._retry.attempts:
            reason = Reason.ATTEMPTS
        if reason and not (reason is Reason.ATTEMPTS and probe):
            return reason

        # A long `retry.wait` is for when nothing else is left, so a hint of minutes goes last.
        for upstream in sorted(order, key=lambda i: max(self.candidates[i].ready_at - now, USUAL_WAIT)):
            if not self.fits(self.candidates[upstream].ready_at - now):
                continue
            # A request's first retry is free, and so is its first attempt on each fallback.
            free = used < 2 or not self.candidates[upstream].failures or not self._retry.budget
            if reason is None and not (free or may_retry(upstream)):
                reason = Reason.BUDGET
            if reason is None or probe:
                self._regenerations += produced
                self.current, self._probe_next = upstream, reason is not None
                if reason:
                    self._slow_down(self.candidates[upstream], failure, now)
                return None
        return Reason.WAIT if probe else reason or Reason.WAIT

    def _slow_down(self, candidate: Candidate, failure: Failure, now: float) -> None:
        """A probe spares the provider, even one whose hints keep asking for the next try at once."""
        cooldown = self._policy.breaker.cooldown if self._policy.breaker else 0.0
        pause = max(cooldown, min(self._pause(candidate, failure, 0.0), self.wait_left))
        candidate.ready_at = max(candidate.ready_at, now + pause)

    def _pause(self, candidate: Candidate, failure: Failure, chance: float) -> float:
        """Unless told otherwise, one that sits out an outage looks as often as an open breaker would."""
        retry = self._retry
        brisk = failure.providers_fault and self._may_wait_long and retry.max_backoff == Retry().max_backoff
        longest = max(LONGEST_COOLDOWN, retry.backoff) if brisk else retry.max_backoff
        return min(backoff(retry, candidate.failures, chance), longest)

    def _may_pass_over(self, failure: Failure) -> bool:
        """Whether a permanent error rules out only the upstream that gave it."""
        if failure.verdict is Verdict.POLICY or failure.cause is Cause.OVERSIZE:
            return False
        too_large_for_this_key = failure.verdict is Verdict.CONTEXT_LENGTH and failure.status == 429
        if failure.cause in (Cause.TLS, Cause.PROXY) or too_large_for_this_key or self._other_keys(failure):
            return True
        return failure.verdict in self._policy.fallback_on or not self.speaks_for_first(failure)

    def _another_key_is_left(self, failure: Failure) -> bool:
        return any(not key.failures for key in self._other_keys(failure))

    def _other_keys(self, failure: Failure, spent_too: bool = False) -> list[Candidate]:
        """Those of the pool that are still usable, if the failure is the current key's own."""
        current = self.candidates[self.current]
        pool = self.candidates if current.pooled and failure.about_the_credential else ()
        return [key for key in pool if key.pooled and (key.usable or spent_too) and key is not current]

    def note(self, failure: Failure, now: float) -> None:
        candidate = self.candidates[self.current]
        self._tireless &= not failure.passes_as_it_came  # directly, the client would have had that answer
        candidate.failures += 1
        if not (self._endless and candidate.stalls):  # or its timers would double without end
            candidate.stalls += failure.cause in STALLS
        elif failure.cause in STALLS and (limit := getattr(candidate.timeouts, failure.cause)):
            longer = max(limit, min(2 * limit, _LONG_ENOUGH))  # a short one would cut a slow answer for ever
            candidate.timeouts = replace(candidate.timeouts, **{failure.cause.value: longer})
        candidate.usable = failure.transient
        if failure.retry_after is None:
            wait = self._pause(candidate, failure, self._random())
        else:
            spread = min(failure.retry_after / 10, _MOST_JITTER)
            jitter = min(spread * self._random(), self.wait_left - failure.retry_after)
            wait = failure.retry_after + max(jitter, 0.0)
        candidate.ready_at = max(candidate.ready_at, now + wait)

    def _preference(self, failure: Failure, exposure: Exposure) -> list[int]:
        """One more try on the same upstream, unless it stalled, is limited, or the rest need that try."""
        order = self._usable(exposure)
        untried = sum(not self.candidates[i].failures for i in order)
        limited = failure.verdict is Verdict.RATE_LIMITED and (failure.retry_after or 0) > _WORTH_WAITING
        stay = (
            self.candidates[self.current].failures == 1
            and not (failure.stalled or limited or self._another_key_is_left(failure))
            and not self.probing
            and self._retry.attempts - self._attempts > untried
        )
        if order and order[0] == self.current and not stay:
            order.append(order.pop(0))
        return order

    def _patient(self, failure: Failure) -> bool:
        """One request cannot open a shared breaker, so one with a long `retry.wait` probes on its own."""
        breaker = self._policy.breaker
        outage = failure.providers_fault or failure.verdict is Verdict.RATE_LIMITED
        if breaker is None or not outage:
            return False
        return self._may_wait_long and self._retry.attempts >= breaker.failures
