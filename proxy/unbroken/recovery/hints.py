"""How long a provider asks us to wait, wherever it says so. Times are in seconds."""

import math
import re
from collections.abc import Mapping
from datetime import datetime
from email.utils import mktime_tz, parsedate_tz

_UNITS = {"ms": 0.001, "mil": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_AMOUNT = re.compile(
    r"(\d{1,9}(?:\.\d+)?) ?(ms|milliseconds?|s|secs?|seconds?|m|mins?|minutes?|h|hours?|d|days?)(?![a-z])"
)
_ADVICE = re.compile(
    rf"(?:again|retry|resets?|wait)(?: in| after| for)? ~?((?:{_AMOUNT.pattern}(?:,? (?:and )?)?)+)"
)
_RESET_HEADER = re.compile(
    r"(x-)?ratelimit-reset(-.+)?|anthropic-ratelimit-(requests|(input-|output-)?tokens|unified)-reset"
)
_LEAST_GUESS = 1.0  # hints of a few milliseconds would spend every attempt at once
_MINUTE = 60.0
_PART_OF_A_REFILL = 15.0


def in_retry_after(headers: Mapping[str, str], unix_time: float) -> float | None:
    # Azure sends 0 ms beside 1 s, and a hint of zero is no hint.
    if milliseconds := seconds(headers.get("retry-after-ms", "")):
        return milliseconds / 1000
    value = headers.get("retry-after", "")
    try:
        date = parsedate_tz(value)
        return seconds(mktime_tz(date) - unix_time if date else value)
    except (ValueError, OverflowError):
        return None


def in_words(message: str) -> float | None:
    """As in "try again in 3 seconds", or "will reset after 1h2m3.5s"."""
    advice = _ADVICE.search(message.lower())
    wait = duration(advice[1]) if advice else None
    return wait if wait and wait >= _LEAST_GUESS else None


def names_a_time(message: str) -> bool:
    return bool(_ADVICE.search(message.lower()))


def in_reset_headers(headers: Mapping[str, str], unix_time: float) -> float | None:
    """The reset of the limit that is used up. If none says that it is, the nearest within a minute."""
    used_up, others = [], []
    for name in filter(_RESET_HEADER.fullmatch, map(str.lower, headers)):
        wait = until(headers[name], unix_time) or 0.0
        remaining, status = name.replace("reset", "remaining"), name.replace("reset", "status")
        state = headers.get(remaining) or headers.get(status)
        if state in ("0", "rejected"):
            used_up.append(wait)
        elif _LEAST_GUESS <= wait <= _MINUTE:
            others.append(wait)
    wait = max(used_up, default=min(others, default=0.0))
    if wait > _MINUTE:
        return wait
    # A limit by the minute names the time when it will be full again, and has room long before.
    return min(wait, _PART_OF_A_REFILL) if wait >= _LEAST_GUESS else None


def until(reset: str, unix_time: float) -> float | None:
    """`reset` is a duration, a Unix time in seconds or milliseconds, or an RFC 3339 date."""
    if (number := seconds(reset)) is None:
        try:
            moment = datetime.fromisoformat(reset)
        except ValueError:
            return duration(reset)
        number = moment.timestamp() if moment.tzinfo else 0.0
    if number < 1e9:
        return seconds(number)
    return seconds((number / 1000 if number > 1e12 else number) - unix_time) if unix_time else None


def duration(text: str) -> float | None:
    amounts = _AMOUNT.findall(text)
    return seconds(sum(float(number) * (_UNITS.get(unit[:3]) or _UNITS[unit[0]]) for number, unit in amounts))


def seconds(value: str | float) -> float | None:
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    return number if 0 < number < math.inf else None
