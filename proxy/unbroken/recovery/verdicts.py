"""Which provider errors are worth a retry, in an HTTP status or inside a stream."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from email.utils import mktime_tz, parsedate_tz
from itertools import chain
from typing import Any

from unbroken.recovery.failures import Cause, Failure, Verdict

ErrorNames = tuple[tuple[Verdict | int, str], ...]
"""Names of errors, under the verdict that they decide (as patterns) or the status that they stand for."""

# The first that matches decides: the provider's names for the error, then its status, then its words.
STATUSES = {
    Verdict.RATE_LIMITED: {429},
    Verdict.TRANSIENT: {408, 409, 500, 502, 503, 504, 520, 521, 522, 523, 524, 529},
}
# Gateways answer with these in any API.
COMMON_NAMES: ErrorNames = (
    (Verdict.POLICY, "content_policy_violation content_filter responsibleaipolicyviolation"),
    (Verdict.QUOTA, "insufficient_quota credit_balance_exhausted billing_error"),
    (Verdict.QUOTA, "organization_usage_limit_exceeded .*_spend_limit_exceeded"),
    (Verdict.CONTEXT_LENGTH, "context_length_exceeded exceed_context_size_error too_many_prompt_tokens"),
    (429, "rate_limit_error rate_limit_exceeded slow_down too_many_requests"),
    (500, "api_error server_error internal_error internal_server_error internal"),
    (503, "overloaded_error server_is_overloaded service_unavailable_error unavailable"),
    (504, "timeout_error"),
)
TOO_LONG = re.compile(
    r"context (length|window|size)|prompt (is )?too long|input is too long|input tokens? (count|exceeded)"
    r"|maximum prompt length",
    re.IGNORECASE,
)
# llama.cpp answers these bad requests with a 500.
BAD_REQUEST_AS_500 = re.compile(r"is too large to process|requires --jinja")

_BY_PRECEDENCE = (Verdict.POLICY, Verdict.QUOTA, Verdict.CONTEXT_LENGTH, Verdict.TRANSIENT)
_NAME_PATTERNS: dict[Verdict, list[str]] = {verdict: [] for verdict in _BY_PRECEDENCE}
_STATUS_OF_NAME: dict[str, int] = {}  # inside a stream there is often no status
_LOGGABLE = re.compile(r"[A-Za-z0-9_.-]{1,48}")


def learn(tables: Iterable[ErrorNames]) -> None:
    """Take in the dialects' names. Each counts in every API, since gateways pass errors on as they came."""
    for meaning, names in chain(COMMON_NAMES, *tables):
        if isinstance(meaning, Verdict):
            _NAME_PATTERNS[meaning] += names.split()
        else:
            _STATUS_OF_NAME.update(dict.fromkeys(f"{names} {names.replace('_', '')}".split(), meaning))


def judge_response(status: int, headers: Mapping[str, str], body: bytes, unix_time: float) -> Failure:
    """Classify an HTTP error. `headers` must answer to lower-case names."""
    error = _Error(body, headers.get("x-amzn-errortype", "").partition(":")[0])
    hint = _hint(headers, unix_time)
    verdict = error.verdict(status)
    if status == 402 and hint is not None:  # OpenRouter, while requests in flight reserve the credit
        verdict = Verdict.RATE_LIMITED
    match headers.get("x-should-retry"), verdict:
        case "true", Verdict.PERMANENT:
            verdict = Verdict.TRANSIENT
        case "false", Verdict.TRANSIENT | Verdict.RATE_LIMITED:
            verdict = Verdict.PERMANENT
    return error.failure(Cause.STATUS, verdict, status, hint)


def judge_event(data: bytes, name: str = "") -> Failure:
    """Classify an error that came inside a 2xx response. `name` is what its framing called it."""
    error = _Error(data, name)
    status = error.status or next(filter(None, map(_STATUS_OF_NAME.get, error.names)), None)
    # An error with no name at all broke an accepted request, which makes it the provider's fault.
    assumed = status or (400 if error.names else 500)
    return error.failure(Cause.IN_BAND, error.verdict(assumed), status, None)


class _Error:
    """The facts in an error body, wherever the provider put them."""

    def __init__(self, body: bytes, name: str) -> None:
        try:
            document = json.loads(body)
        except (ValueError, RecursionError):
            document = {"message": body[:500].decode(errors="replace").strip()}
        fields = list(_fields(document))
        names = [name] + [
            value
            for wanted in ("error_code", "code", "type", "status", "quotaId", "finish_reason")
            for key, value in fields
            if key == wanted and isinstance(value, str)
        ]
        names = [n[:100] for n in names if n not in ("", "error", "failed", "response.failed")]
        self.names = [n.lower() for n in names if not n.isdigit()]
        self.code = next((n for n in names if _LOGGABLE.fullmatch(n)), None)
        self.message = next((v for k, v in fields if k in ("message", "error") and isinstance(v, str)), "")
        numbers = (str(v) for k, v in fields if k in ("status_code", "code") and isinstance(v, int | str))
        self.status = next((int(n) for n in numbers if re.fullmatch(r"[45][0-9][0-9]", n)), None)
        delay = next((v for k, v in fields if k == "retryDelay" and isinstance(v, str)), "")
        self.retry_delay = _seconds(delay.removesuffix("s"))
        # A ChatGPT plan's. Other quotas send hints too, but Gemini's daily one names the next minute.
        reset = next((v for k, v in fields if k == "resets_in_seconds" and isinstance(v, int)), None)
        self.resets_in = None if reset is None else _seconds(str(reset + 1))  # it is rounded down

    def failure(self, cause: Cause, verdict: Verdict, status: int | None, hint: float | None) -> Failure:
        delay = self.resets_in or hint or self.retry_delay
        renews = verdict is Verdict.QUOTA and self.resets_in is not None
        return Failure(cause, verdict, status, self.code, self.message, delay, renews)

    def verdict(self, status: int) -> Verdict:
        for verdict, patterns in _NAME_PATTERNS.items():
            if any(re.fullmatch(pattern, name) for pattern in patterns for name in self.names):
                return verdict
        if status == 500 and BAD_REQUEST_AS_500.search(self.message):
            return Verdict.PERMANENT
        for verdict, statuses in STATUSES.items():
            if status in statuses:
                return verdict
        if status in (400, 413, 422) and TOO_LONG.search(self.message):
            return Verdict.CONTEXT_LENGTH
        return Verdict.QUOTA if status == 402 else Verdict.PERMANENT


def _fields(node: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Key and value pairs of the error and its details, the innermost error's first."""
    if depth > 6:
        return
    if isinstance(node, list):
        for item in node[:16]:
            yield from _fields(item, depth + 1)
    elif isinstance(node, dict):
        for key in ("response", "choices", "error", "details", "violations", "innererror"):
            yield from _fields(node.get(key), depth + 1)
        yield from node.items()


def _hint(headers: Mapping[str, str], unix_time: float) -> float | None:
    # Azure sends 0 ms beside 1 s, and a hint of zero is no hint.
    if milliseconds := _seconds(headers.get("retry-after-ms", "")):
        return milliseconds / 1000
    value = headers.get("retry-after", "")
    try:
        date = parsedate_tz(value)
        return _seconds(str(mktime_tz(date) - unix_time) if date else value)
    except (ValueError, OverflowError):
        return None


def _seconds(text: str) -> float | None:
    try:
        seconds = float(text)
    except ValueError:
        return None
    return seconds if 0 < seconds < math.inf else None
