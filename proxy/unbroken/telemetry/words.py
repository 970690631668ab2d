"""What happened to a turn, in words for a person who has not read the manual.

They hold an upstream's name and nothing that a client or a provider wrote, so they may go into a prompt.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from heapq import nlargest
from typing import NamedTuple

from unbroken.recovery.failures import NAME_NOT_RESOLVED, OUT_OF_FILES, STALLS, Cause, Phase
from unbroken.telemetry.record import AttemptRecord, Outcome, Record, Stage

FIRST_STEP = (
    "Start an agent with `unbroken run -- claude`, or let `unbroken setup` do that for all of them. "
    "`unbroken demo` shows a recovery, and needs no key."
)
_PROVIDERS = {
    r"api\.anthropic\.com": "Anthropic",
    r"(.+\.)?(api\.openai|chatgpt)\.com": "OpenAI",
    r"(generativelanguage|.*cloudcode-pa)\.googleapis\.com": "Google",
    r".*aiplatform\..*googleapis\.com": "Vertex AI",
    r"bedrock-.+\.(amazonaws\.com|api\.aws)": "Amazon Bedrock",
    r".+\.azure\.(com|us)": "Azure",
    r".+\.githubcopilot\.com": "GitHub Copilot",
    r".+\.mistral\.ai": "Mistral",
    r"(.+\.)?openrouter\.ai": "OpenRouter",
    r"(.+\.)?dashscope.*\.aliyuncs\.com": "Alibaba Cloud",
    r"api\.deepseek\.com": "DeepSeek",
    r"api\.groq\.com": "Groq",
    r"api\.x\.ai": "xAI",
}
_MOST_NAMED = 3
SILENT = "silent"
# Each follows "is" or "was".
_STATES = {
    Cause.CONNECT: "unreachable",
    Cause.TLS: "failing to set up TLS",
    Cause.PROXY: "blocked by the HTTP proxy",
    Cause.STALE_CONNECTION: "dropping connections",
    Cause.RESET: "dropping connections",
    Cause.FIN: "dropping connections",
    Cause.EARLY_END: "breaking off its answers",
    Cause.MALFORMED: "sending garbled data",
    Cause.OVERSIZE: "sending too much at once",
    Cause.STATUS: "answering with errors",
    Cause.IN_BAND: "answering with errors",
    Cause.PROVIDER_FAILURE: "answering with errors",
    Cause.MODEL_FAILURE: "garbling its answers",
    Cause.BROKEN_CALL: "sending broken tool calls",
    Cause.NO_ANSWER: "sending empty answers",
    **dict.fromkeys(STALLS, SILENT),
}
_NOT_ITS_FAULT = {
    NAME_NOT_RESOLVED: "not found on the network",
    OUT_OF_FILES: "out of reach of a proxy with too many open files",
}
_OVERLOAD = re.compile(r"overload|capacity", re.IGNORECASE)
_RATE_LIMIT = re.compile(r"rate.?limit|usage.?limit|resource.?exhausted|throttl", re.IGNORECASE)
_MISHAPS = {
    Cause.MODEL_FAILURE: "garbled an answer",
    Cause.BROKEN_CALL: "sent a broken tool call",
    Cause.NO_ANSWER: "sent an empty answer",
}
_WHILE = {
    Phase.THINKING: "while thinking",
    Phase.TOOL: "in a tool call",
    Phase.PROVIDER_TOOL: "in a tool call",
}


class Trouble(NamedTuple):
    """A mishap in one answer, or a spell in which an upstream gave none. Times are Unix times."""

    words: str
    start: float
    end: float
    lasts: bool


def provider(upstream: str) -> str:
    """By default an upstream is named by its host, and by its model if it has one."""
    host, _, model = upstream.partition("/")
    name = next((name for hosts, name in _PROVIDERS.items() if re.fullmatch(hosts, host)), host)
    return f"{name} ({model})" if model else name


def state(failed: AttemptRecord) -> str:
    """What its upstream is, if it goes on like this."""
    code = failed.code or ""
    if failed.cause not in (Cause.STATUS, Cause.IN_BAND):
        return _NOT_ITS_FAULT.get(code) or (_STATES[failed.cause] if failed.cause else SILENT)
    if failed.status == 529 or _OVERLOAD.search(code):
        return "overloaded"
    if failed.status == 429 or _RATE_LIMIT.search(code):
        return "limiting your requests"
    if failed.cause is Cause.IN_BAND:
        return _STATES[failed.cause]
    return "unavailable" if failed.status == 503 else f"answering with error {failed.status}"


def span(seconds: float) -> str:
    seconds = max(seconds, 0)
    if seconds < 119.5:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 7170 else f"{seconds / 3600:.0f} hours"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def unanswered(record: Record) -> list[AttemptRecord]:
    """The attempts that have failed since the model last said anything, with the one that said it."""
    failed: list[AttemptRecord] = []
    if record.stages and record.stages[-1][1] not in (Stage.WAITING, Stage.BACKING_OFF):
        return failed
    for attempt in reversed([record.attempts[index] for index in record.leaders]):
        if _is_setback(attempt):
            failed.insert(0, attempt)
        if _spoke(attempt):
            break
    return failed


def waited_from(failed: AttemptRecord) -> float:
    """When the client began to wait because of it, in seconds from the request's start."""
    return failed.start + failed.age * _spoke(failed)


def was_abandoned(record: Record) -> bool:
    """Whether its client left while we were still trying to get an answer."""
    return record.outcome is Outcome.CLIENT_LEFT and any(failed.retried for failed in unanswered(record))


def troubles(record: Record) -> Iterator[Trouble]:
    """A spell lasts until the next attempt, or else until the turn's end."""
    attempts, length = [record.attempts[index] for index in record.leaders], record.duration or record.seen
    for attempt, following in zip(attempts, [*attempts[1:], None], strict=False):
        if not _is_setback(attempt):
            continue
        who, start = provider(attempt.upstream), record.time + waited_from(attempt)
        if attempt.flaw or _spoke(attempt) or attempt.cause in _MISHAPS:
            what = "refused a flawed history" if attempt.flaw else _mishap(attempt)
            yield Trouble(f"{who} {what}", start, start, lasts=False)
            continue
        end = max(attempt.start + attempt.age, following.start if following else length)
        yield Trouble(f"{who} was {state(attempt)}", start, record.time + end, lasts=True)


class Account:
    """The troubles of one turn or of many. Turns that sat out one outage together count its time once."""

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.turns = 0
        self._spells: dict[str, list[tuple[float, float]]] = {}
        self._mishaps: dict[str, int] = {}
        for record in records:
            self.add(record)

    def __bool__(self) -> bool:
        return self.turns > 0

    def add(self, record: Record) -> None:
        self.turns += 1
        for words, start, end, lasts in troubles(record):
            if not lasts:
                self._mishaps[words] = self._mishaps.get(words, 0) + 1
                continue
            spells = self._spells.setdefault(words, [])
            later = []
            while spells and spells[-1][1] >= start:
                if (spell := spells.pop())[0] > end:
                    later.append(spell)
                else:
                    start, end = min(start, spell[0]), max(end, spell[1])
            spells += [(start, end), *reversed(later)]

    def __str__(self) -> str:
        lengths = {words: sum(end - start for start, end in spells) for words, spells in self._spells.items()}
        told = [f"{words} for {span(s) if s >= 1.5 else 'a moment'}" for words, s in _worst(lengths)]
        told += [
            words + {1: "", 2: " twice"}.get(int(n), f" {n:,} times") for words, n in _worst(self._mishaps)
        ]
        if untold := len(lengths) + len(self._mishaps) - len(told):
            told.append(f"and {counted(untold, 'lesser trouble')}")
        return ", ".join(told)


def _worst(sizes: Mapping[str, float]) -> list[tuple[str, float]]:
    """The largest few, in the order in which they came."""
    largest = nlargest(_MOST_NAMED, sizes, key=sizes.__getitem__)
    return [(words, size) for words, size in sizes.items() if words in largest]


def _is_setback(attempt: AttemptRecord) -> bool:
    """A stale pooled connection is routine, and a refusal that is passed on is the provider's answer."""
    if attempt.cause is Cause.STALE_CONNECTION:
        return False
    return attempt.lost or attempt.transient or (attempt.retried and attempt.cause is not None)


def _spoke(attempt: AttemptRecord) -> bool:
    return attempt.first_output is not None or attempt.phase not in (None, Phase.CONNECTING, Phase.WAITING)


def _mishap(attempt: AttemptRecord) -> str:
    if attempt.cause in _MISHAPS:
        return _MISHAPS[attempt.cause]
    verb = "fell silent" if attempt.lost or attempt.cause in STALLS else "broke off"
    return f"{verb} {_WHILE.get(attempt.phase or Phase.TEXT, 'in mid-answer')}"
