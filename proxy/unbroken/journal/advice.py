"""What recent turns say about the settings and the network, where there are enough of them to say it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

import msgspec

from unbroken.recovery.failures import Cause, Reason
from unbroken.telemetry.record import Outcome, Record

ENOUGH = 3
_LEAST_TIMEOUT = 5.0  # no hop's timer is shorter
_HANG_UPS = (Cause.RESET, Cause.FIN, Cause.EARLY_END)
_LIMITS = {
    Reason.SEALED: ("ran out of seals", "Raise retry.sealed, or use hold: [thinking, tools]."),
    Reason.ATTEMPTS: ("ran out of attempts", "Raise retry.attempts, or give the route a second upstream."),
    Reason.REGENERATIONS: ("ran out of regenerations", "Raise retry.regenerations; each one is billed."),
    Reason.WAIT: ("could not wait long enough to retry", "Raise retry.wait, or add a second upstream."),
    Reason.BUDGET: ("found the retry budget spent", "retry.budget: false lifts that limit."),
    Reason.BREAKER: ("met an open breaker", "A second upstream would take such requests."),
    Reason.SHUTDOWN: ("were ended by a shutdown", "Raise drain, and the supervisor's grace period with it."),
}


class Advice(msgspec.Struct, frozen=True):
    finding: str
    remedy: str


def advise(records: Sequence[Record]) -> list[Advice]:
    failed = [record for record in records if record.outcome is Outcome.FAILED]
    return [*_timeouts_on_the_way(records), *_holding(failed), *_limits(failed)]


def _timeouts_on_the_way(records: Sequence[Record]) -> Iterator[Advice]:
    ages = defaultdict(list)
    for record in records:
        for cut in record.cuts:
            if cut.cause in _HANG_UPS and cut.age >= _LEAST_TIMEOUT:
                ages[cut.upstream].append(cut.age)
    for upstream, all_ages in sorted(ages.items()):
        # A timer fires within a fraction of its time; cuts by chance spread out.
        clusters = ([age for age in all_ages if 0 <= age - first <= 0.03 * first] for first in all_ages)
        cluster = max(clusters, key=len)
        if len(cluster) >= max(ENOUGH, len(all_ages) / 2):
            yield Advice(
                f"Cuts cluster at {median(cluster):.0f} s: a hop has a timeout",
                f"{len(cluster)} of {len(all_ages)} long attempts that were cut on the way to {upstream} "
                "ended at that age. Look at the load balancers, gateways and proxies in between.",
            )


def _holding(failed: Sequence[Record]) -> Iterator[Advice]:
    routes = Counter(
        record.route
        for record in failed
        if record.reason is Reason.COMMITTED
        and record.streaming
        and record.hold != "all"
        and not record.hold_lifted
    )
    if count := routes.total():
        yield Advice(
            f"{count} failed turn{'s' * (count > 1)} would have been recovered by hold: all",
            f"Part of the answer had left before the cut, on {', '.join(sorted(routes))}, so no retry was "
            "safe. hold: [text, tools] does as much, and still shows thinking live.",
        )


def _limits(failed: Sequence[Record]) -> Iterator[Advice]:
    for reason, count in Counter(record.reason for record in failed).most_common():
        if reason in _LIMITS and count >= ENOUGH:
            what, remedy = _LIMITS[reason]
            yield Advice(f"{count} failed turns {what}", remedy)
