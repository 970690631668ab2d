"""Whose credential an upstream gets, and for how long a refusal of it is remembered."""

import re

from unbroken.config import Route
from unbroken.recovery.failures import Failure, Verdict
from unbroken.upstreams.headers import caller_of
from unbroken.upstreams.outbound import Call

_ACCOUNT_HEADER = re.compile("organization|project|account|workspace|user-profile", re.IGNORECASE)
_LIMITED_REST = 10.0
_SPENT_REST = 300.0
_LONGEST_REST = 86400.0


def credential_at(call: Call, index: int) -> str:
    """Tells credentials apart within this process, without keeping them.

    A client's header can choose the account even under a key of ours, and a wrong one is refused.
    """
    upstream = call.route.upstreams[index]
    key = upstream.api_key or caller_of(call.headers, call.query)
    accounts = (value for name, value in call.headers.items() if _ACCOUNT_HEADER.search(name))
    return str(hash((key, upstream.headers, *accounts)))


def rest_after(failure: Failure, route: Route, index: int) -> float:
    """The seconds for which other requests prefer the rest of the chain. Zero if they must not."""
    if len(route.upstreams) == 1 or not failure.about_the_credential:
        return 0.0
    if failure.verdict is Verdict.RATE_LIMITED or (failure.renews and _may_fall_back(failure, route, index)):
        return min(failure.retry_after or _LIMITED_REST, _LONGEST_REST)
    return _SPENT_REST if _may_fall_back(failure, route, index) else 0.0


def _may_fall_back(failure: Failure, route: Route, index: int) -> bool:
    in_a_pool = sum(map(route.pooled, range(len(route.upstreams)))) > 1
    return index > 0 or in_a_pool or failure.verdict in route.policy.fallback_on
