"""Which provider errors are worth a retry, in an HTTP status or inside a stream."""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from msgspec.structs import replace

from unbroken.recovery import hints
from unbroken.recovery.failures import FLAWED_HISTORY, Cause, Failure, Hint, Verdict
from unbroken.recovery.known_errors import (
    BAD_REQUEST_WORDS,
    LONG_LIMIT,
    OVERLOAD,
    REQUEST_AT_FAULT,
    SIGNS,
    STATUS_NAMES,
    STATUSES,
    Sign,
)

LONG_SILENCE = 20.0

_NAME_FIELDS = ("error_code", "code", "type", "status", "quotaId", "finish_reason", "reason")
_EMPTY_NAMES = ("", "error", "failed", "response.failed")
_LOGGABLE = re.compile(r"[A-Za-z0-9_.-]{1,48}")
_MOST_READ = 2000  # characters of a message, which may quote a whole prompt


def judge_response(status: int, headers: Mapping[str, str], body: bytes, unix_time: float) -> Failure:
    """Classify an HTTP error. `headers` must answer to lower-case names."""
    if status == 407:
        return refused_by_proxy(status)
    error = _Error(body, headers.get("x-amzn-errortype", "").partition(":")[0], unix_time)
    pause, hint = _pause_in(status, headers, error, unix_time)
    verdict = error.verdict(status, pause)
    if status == 402 and hint is Hint.RETRY_AFTER:  # OpenRouter, while requests in flight reserve the credit
        verdict = Verdict.RATE_LIMITED
    match headers.get("x-should-retry"), verdict:
        case "true", Verdict.PERMANENT:
            verdict = Verdict.TRANSIENT
        case "false", Verdict.TRANSIENT | Verdict.RATE_LIMITED | Verdict.UNCERTAIN:
            verdict = Verdict.PERMANENT
    overloaded = status == 503 and re.search(OVERLOAD, " ".join((*error.names, error.words)))
    turned_away = bool(overloaded) or status in (429, 529) or verdict in FLAWED_HISTORY
    return replace(error.failure(Cause.STATUS, verdict, status, pause), turned_away=turned_away, hint=hint)


def _pause_in(
    status: int, headers: Mapping[str, str], error: "_Error", unix_time: float
) -> tuple[float | None, Hint]:
    if asked := hints.in_retry_after(headers, unix_time):
        return asked, Hint.RETRY_AFTER
    if status != 429:
        return error.hint if error.is_json else None, Hint.BODY  # error pages name any time
    if error.hint or hints.names_a_time(error.words):  # "in 200ms" is no call to wait for a refill
        return error.hint, Hint.BODY
    return hints.in_reset_headers(headers, unix_time), Hint.REFILL


def judge_event(data: bytes, name: str = "") -> Failure:
    """Classify an error that came inside a 2xx response. `name` is what its framing called it."""
    error = _Error(data, name)
    status = error.status
    verdict = error.verdict(status or 400, error.hint)
    if verdict is Verdict.PERMANENT and not (status or error.blames_the_request):
        # The request had been accepted, so an error with no name at all is the provider's fault.
        verdict = Verdict.UNCERTAIN if error.names else Verdict.TRANSIENT
    elif verdict is Verdict.BAD_ARGUMENTS and status == 500:
        verdict = Verdict.UNCERTAIN  # llama.cpp has the same words for the call that the model is writing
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
        names = [n[:100] for n in (name, *self._texts(*_NAME_FIELDS)) if n not in _EMPTY_NAMES]
        self.names = tuple(n.lower() for n in names if not n.isdigit())
        self.code = next(filter(_LOGGABLE.fullmatch, names), None)
        self.message = next(
            (v for k, v in self._fields if k in ("message", "error") and isinstance(v, str)), ""
        )
        # OpenRouter's own message says nothing, and the provider's is `raw`.
        self.words = " ".join(text[:_MOST_READ] for text in (self.message, *self._texts("raw"))).lower()
        self._codes = tuple(filter(str.isdigit, self._numbers("status_code", "code", "originalStatusCode")))

    @property
    def status(self) -> int | None:
        """The one that it gives, or else the one that its name stands for."""
        numbers = self._numbers("status_code", "code", "status")
        given = (int(n) for n in numbers if re.fullmatch(r"[45][0-9][0-9]", n))
        named = (status for name in self.names for status, names in STATUS_NAMES if _is_among(name, names))
        return next(chain(given, named), None)

    @property
    def blames_the_request(self) -> bool:
        named = any(re.search(REQUEST_AT_FAULT, name) for name in self.names)
        worded = any(re.search(words, self.words) for words in BAD_REQUEST_WORDS)
        return named or worded or any(self._texts("param"))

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
        for sign in SIGNS:
            if (status in sign.statuses or not sign.statuses) and self._shows(sign):
                return sign.verdict
        if status == 429 and hint is None and re.search(LONG_LIMIT, self.words):
            return Verdict.QUOTA
        return STATUSES.get(status, Verdict.PERMANENT)

    def failure(self, cause: Cause, verdict: Verdict, status: int | None, hint: float | None) -> Failure:
        reset = self.reset if verdict is Verdict.QUOTA else None
        names = self.names + self._codes
        return Failure(cause, verdict, status, self.code, self.message, reset or hint, bool(reset), names)

    def _shows(self, sign: Sign) -> bool:
        named = any(_is_among(name, sign.names) for name in self.names + self._codes)
        return named or any(re.search(words, self.words) for words in sign.words)

    def _texts(self, *keys: str) -> list[str]:
        return [v for key in keys for k, v in self._fields if k == key and isinstance(v, str)]

    def _numbers(self, *keys: str) -> list[str]:
        """Some write them as strings."""
        return [str(v)[:40] for k, v in self._fields if k in keys and isinstance(v, int | float | str)]


def _is_among(name: str, patterns: str) -> bool:
    return bool(re.fullmatch(patterns.replace(" ", "|"), name))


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
