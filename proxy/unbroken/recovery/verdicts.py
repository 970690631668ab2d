"""Which provider errors are worth a retry, in an HTTP status or inside a stream."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from msgspec.structs import replace

from unbroken.recovery import hints
from unbroken.recovery.failures import Cause, Failure, Verdict

ErrorNames = tuple[tuple[Verdict | int, str], ...]
"""Patterns for the names of errors, under the verdict that they decide or the status that they stand for."""

# The first that matches decides: the provider's names for the error, then its words, then its status.
# Gateways answer with these names in any API.
COMMON_NAMES: ErrorNames = (
    (Verdict.POLICY, "content_filter data_inspection_failed .*_policy .*policy_?violation"),
    (Verdict.AUTH, "authentication_error unauthenticated invalid_api_key account_deactivated token_expired"),
    (Verdict.QUOTA, "insufficient_quota credit_balance_exhausted billing_error billing_not_active"),
    (Verdict.QUOTA, "organization_usage_limit_exceeded .*_spend_limit_exceeded"),
    (Verdict.CONTEXT_LENGTH, "context_length_exceeded exceed_context_size_error too_many_prompt_tokens"),
    (429, "rate_?limit_?(error|exceeded|reached) slow_down too_?many_?requests"),
    (500, "api_?error server_?error internal(_?server)?_?error internal"),
    (502, "stream_read_error upstream_error"),
    (503, "overloaded_?error server_is_overloaded service_?unavailable_?error unavailable capacity_exceeded"),
    (504, "timeout_?error"),
)
REQUEST_AT_FAULT = re.compile(
    r"invalid(?!.?(response|output))|validation|bad.?request|unsupported|not.?(found|supported|allowed)"
    r"|too.?(large|long|small)|permission|forbidden|denied"
)
"""Part of a name, in an error that has no status."""
WORDS = (
    (Verdict.PERMANENT, {500}, r"is too large to process|requires --jinja"),  # llama.cpp's bad requests
    (Verdict.CONTEXT_LENGTH, {413, 429}, r"request too large for .* per min"),  # no wait makes it fit
    (Verdict.QUOTA, {400, 403, 429}, r"credit balance is too low|insufficient (balance|credits)"),
    (Verdict.QUOTA, {400, 403, 429}, r"reached your specified .*usage limits|used all available credits"),
    (Verdict.AUTH, {400, 403}, r"incorrect api key|api key (not valid|expired|was reported as leaked)"),
    (
        Verdict.AUTH,
        {400, 403},
        r"organization has been disabled|authentication failed|token has been revoked",
    ),
    (Verdict.FOREIGN_THINKING, {400}, r"invalid \W?(signature|data)\W? in \W?(redacted_)?thinking"),
    (
        Verdict.FOREIGN_THINKING,
        {400},
        r"(corrupted|invalid) thought.signature|thought.signature is not valid",
    ),
    (Verdict.FOREIGN_THINKING, {400}, r"encrypted.content .*could not be|not decrypt .*encrypted.content"),
    (Verdict.CONTEXT_LENGTH, {400, 413, 422}, r"context (length|window|size)|maximum prompt length"),
    (
        Verdict.CONTEXT_LENGTH,
        {400, 413, 422},
        r"(prompt|input) (is )?too long|input tokens? (count|exceeded)",
    ),
    (Verdict.RATE_LIMITED, {400}, r"too many requests|rate limit (exceeded|reached)|\bthrottl(ed|ing)\b"),
)
STATUSES = {
    **dict.fromkeys(
        (408, 409, 498, 499, 500, 502, 503, 504, 520, 521, 522, 523, 524, 529), Verdict.TRANSIENT
    ),
    401: Verdict.AUTH,
    402: Verdict.QUOTA,
    429: Verdict.RATE_LIMITED,
}
LONG_LIMIT = re.compile(r"per[ -](day|week|month)\b|\b(daily|weekly|monthly) |usage limit reached")
OVERLOAD = re.compile(r"overloaded|slow_down|high demand|loading model")
"""Tells a provider's own 503 from that of a hop, which may have lost a request that was already running."""
LONG_SILENCE = 20.0

_BY_PRECEDENCE = (
    *(Verdict.POLICY, Verdict.FOREIGN_THINKING, Verdict.QUOTA, Verdict.AUTH, Verdict.CONTEXT_LENGTH),
    *(Verdict.TRANSIENT, Verdict.UNCERTAIN),
)
_NAMES: dict[Verdict | int, list[str]] = {verdict: [] for verdict in _BY_PRECEDENCE}
_NAME_FIELDS = ("error_code", "code", "type", "status", "quotaId", "finish_reason", "reason")
_LOGGABLE = re.compile(r"[A-Za-z0-9_.-]{1,48}")
_MOST_READ = 2000  # characters of a message, which may quote a whole prompt


def learn(tables: Iterable[ErrorNames]) -> None:
    """Take in the dialects' names. Each counts in every API, since gateways pass errors on as they came."""
    for meaning, names in chain(COMMON_NAMES, *tables):
        _NAMES.setdefault(meaning, []).append(names.replace(" ", "|"))


def judge_response(status: int, headers: Mapping[str, str], body: bytes, unix_time: float) -> Failure:
    """Classify an HTTP error. `headers` must answer to lower-case names."""
    if status == 407:
        return refused_by_proxy(status)
    error = _Error(body, headers.get("x-amzn-errortype", "").partition(":")[0], unix_time)
    asked = hints.in_retry_after(headers, unix_time)
    hint = asked or (error.hint if error.is_json or status == 429 else None)  # error pages name any time
    if status == 429:
        hint = hint or hints.in_reset_headers(headers, unix_time)
    verdict = error.verdict(status, hint)
    if status == 402 and asked:  # OpenRouter, while requests in flight reserve the credit
        verdict = Verdict.RATE_LIMITED
    match headers.get("x-should-retry"), verdict:
        case "true", Verdict.PERMANENT:
            verdict = Verdict.TRANSIENT
        case "false", Verdict.TRANSIENT | Verdict.RATE_LIMITED | Verdict.UNCERTAIN:
            verdict = Verdict.PERMANENT
    overloaded = status == 503 and OVERLOAD.search(" ".join((*error.names, error.words)))
    turned_away = bool(overloaded) or status in (429, 529) or verdict is Verdict.FOREIGN_THINKING
    return replace(error.failure(Cause.STATUS, verdict, status, hint), turned_away=turned_away)


def judge_event(data: bytes, name: str = "") -> Failure:
    """Classify an error that came inside a 2xx response. `name` is what its framing called it."""
    error = _Error(data, name)
    status = error.status or error.named_status
    verdict = error.verdict(status or 400, error.hint)
    if verdict is Verdict.PERMANENT and not (status or error.blames_the_request):
        # The request had been accepted, so an error with no name at all is the provider's fault.
        verdict = Verdict.UNCERTAIN if error.names else Verdict.TRANSIENT
    return error.failure(Cause.IN_BAND, verdict, status, error.hint)


def refused_by_proxy(status: int) -> Failure:
    """An HTTP proxy on the way would not connect us to the upstream."""
    if status >= 500 or status in STATUSES.keys() - {401, 402}:
        return Failure(Cause.CONNECT, code=f"Proxy{status}")
    code = "ProxyAuthenticationRequired" if status == 407 else None
    return Failure(Cause.PROXY, Verdict.PERMANENT, status, code)


def reconsider(failure: Failure, retry_on: frozenset[str], silence: float) -> Failure:
    """What a turn makes of it. Its reader keeps what seems final, so a client can get that as it came."""
    failure = replace(failure, after_silence=silence >= LONG_SILENCE)
    if failure.transient or failure.verdict is Verdict.POLICY:
        return failure
    listed = not retry_on.isdisjoint((str(failure.status), *failure.names))
    if listed or failure.verdict is Verdict.UNCERTAIN:
        return replace(failure, verdict=Verdict.TRANSIENT)
    return failure


class _Error:
    """The facts in an error body, wherever the provider put them."""

    def __init__(self, body: bytes, name: str, unix_time: float = 0.0) -> None:
        try:
            document, self.is_json = json.loads(body), True
        except (ValueError, RecursionError):
            document, self.is_json = {"message": body[:500].decode(errors="replace").strip()}, False
        self._fields = list(_fields(document))
        self._unix_time = unix_time
        names = [name, *self._texts(*_NAME_FIELDS)]
        names = [n[:100] for n in names if n not in ("", "error", "failed", "response.failed")]
        self.names = tuple(n.lower() for n in names if not n.isdigit())
        self.code = next((n for n in names if _LOGGABLE.fullmatch(n)), None)
        self.message = next(
            (v for k, v in self._fields if k in ("message", "error") and isinstance(v, str)), ""
        )
        # OpenRouter's own message says nothing, and the provider's is `raw`.
        self.words = " ".join(text[:_MOST_READ] for text in (self.message, *self._texts("raw"))).lower()
        numbers = self._numbers("status_code", "code")
        self.status = next((int(n) for n in numbers if re.fullmatch(r"[45][0-9][0-9]", n)), None)
        self._codes = tuple(n for n in numbers if n.isdigit())

    @property
    def named_status(self) -> int | None:
        """Inside a stream there is often no status."""
        statuses = [meaning for meaning in _NAMES if isinstance(meaning, int)]
        return next((status for name in self.names for status in statuses if _means(status, name)), None)

    @property
    def blames_the_request(self) -> bool:
        return any(map(REQUEST_AT_FAULT.search, self.names)) or any(self._texts("param"))

    @property
    def reset(self) -> float | None:
        """When a usage limit ends. Gemini's daily one sends a hint too, but that names the next minute."""
        waits = [
            (hints.seconds(n) or 0) + 1 for n in self._numbers("resets_in_seconds")
        ]  # it is rounded down
        times = self._numbers("resets_at", "X-RateLimit-Reset", "quotaResetDelay")
        return next(filter(None, chain(waits, (hints.until(time, self._unix_time) for time in times))), None)

    @property
    def hint(self) -> float | None:
        delays = map(hints.duration, self._texts("retryDelay"))
        return self.reset or next(filter(None, delays), None) or hints.in_words(self.words)

    def verdict(self, status: int, hint: float | None) -> Verdict:
        for verdict in _BY_PRECEDENCE:
            if any(_means(verdict, name) for name in self.names):
                return verdict
        for verdict, statuses, words in WORDS:
            if status in statuses and re.search(words, self.words):
                return verdict
        if status == 429 and hint is None and LONG_LIMIT.search(self.words):
            return Verdict.QUOTA
        return STATUSES.get(status, Verdict.PERMANENT)

    def failure(self, cause: Cause, verdict: Verdict, status: int | None, hint: float | None) -> Failure:
        reset = self.reset if verdict is Verdict.QUOTA else None
        names = self.names + self._codes
        return Failure(cause, verdict, status, self.code, self.message, reset or hint, bool(reset), names)

    def _texts(self, *keys: str) -> list[str]:
        return [v for key in keys for k, v in self._fields if k == key and isinstance(v, str)]

    def _numbers(self, *keys: str) -> list[str]:
        """Some write them as strings."""
        return [str(v)[:40] for k, v in self._fields if k in keys and isinstance(v, int | float | str)]


def _means(meaning: Verdict | int, name: str) -> bool:
    return any(re.fullmatch(pattern, name) for pattern in _NAMES[meaning])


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
        if "message" in node:  # a response's own metadata is the client's
            yield from _fields(node.get("metadata"), depth + 1)
        yield from _fields(node.get("headers"), depth + 1)
