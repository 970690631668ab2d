"""One turn's record, told as text."""

from collections.abc import Iterator
from datetime import datetime

from unbroken.journal.advice import remedy_for
from unbroken.journal.store import RUNNING
from unbroken.recovery.failures import Cause, Reason
from unbroken.recovery.rungs import Rung
from unbroken.telemetry.logs import printable
from unbroken.telemetry.record import AttemptRecord, Record, Stage

_RUNGS = {
    Rung.HELD: "text waits for the end",
    Rung.RETRACT_MESSAGE: "text is live, and a cut message is taken back",
    Rung.RETRACT_TEXT: "text is live, and a cut text is taken back",
    Rung.LEAD_IN: "the start of a text waits for a tool call",
    Rung.LIVE: "text is live",
}
_REASONS = {
    Reason.PERMANENT: "the error is permanent",
    Reason.COMMITTED: "part of the answer had been delivered",
    Reason.PROVIDER_TOOL: "the provider had started a tool",
    Reason.SIDE_EFFECTS: "the request may have had side effects",
    Reason.BREAKER: "the breaker was open",
    Reason.SHUTDOWN: "the proxy was shutting down",
    Reason.INTERNAL: "the proxy met a bug",
}


def started_at(record: Record) -> str:
    return f"{datetime.fromtimestamp(record.time):%Y-%m-%d %H:%M:%S}"


def timeline(record: Record) -> str:
    usage = record.usage
    tokens = {"in": usage.input_tokens, "out": usage.output_tokens} if usage else {}
    facts = {
        "request": record.id,
        "started": started_at(record),
        "call": " ".join(filter(None, (record.method, record.route, record.dialect, record.model))),
        "hold": record.streaming and record.hold,
        "rung": record.rung and f"{record.rung} ({_RUNGS[record.rung]})",
        "outcome": record.outcome or RUNNING,
        "status": record.status,
        "rejected": record.rejection,
        "upstream": record.upstream,
        "replay of": record.replay_of,
        "sealed": record.sealed,
        "retracted": record.retracted and f"{record.retracted} cut text{'s' * (record.retracted > 1)}",
        "hold ended": record.hold_lifted and f"at limits.{record.hold_lifted}",
        "tokens": ", ".join(f"{count} {way}" for way, count in tokens.items() if count is not None),
        "capture": record.capture and f"sha256:{record.capture}",
    }
    lines = [f"{name:<11}{value}" for name, value in facts.items() if value]
    moments = sorted(_moments(record), key=lambda moment: moment[0])
    if record.duration or (record.status and not record.attempts):
        moments.append((record.duration, f"end: {record.outcome or RUNNING}"))
    lines += ["", *(f"{time:9.3f}s  {text}" for time, text in moments)]
    if remedy := remedy_for(record):
        lines += ["", f"{'advice':<11}{remedy.saves('this turn')}. {remedy.why}"]
    return "\n".join(map(printable, lines)).rstrip()


def _moments(record: Record) -> Iterator[tuple[float, str]]:
    """Among equal times, the order here stands."""
    stages, end = list(record.stages), 0.0
    for number, attempt in enumerate(record.attempts, 1):
        while stages and stages[0][1] is Stage.BACKING_OFF:
            yield min(max(stages.pop(0)[0], end), attempt.start), "backing off"
        notes = " (the breaker's probe)" * attempt.probe + " (continuing the text)" * attempt.continuation
        notes += f" (a hedge: attempt {number - 1} is silent, and goes on)" * attempt.hedge
        yield attempt.start, f"attempt {number} to {attempt.upstream}{notes}"
        last = number == len(record.attempts)
        # Each time is rounded on its own, so a sum can overshoot what came after it.
        limit = record.duration or float("inf") if last else record.attempts[number].start
        racing = attempt.hedge or (not last and record.attempts[number].hedge)
        end = min(attempt.start + attempt.age, record.duration or float("inf") if racing else limit)
        which = f"attempt {number} " * racing
        while stages and stages[0][1] is not Stage.BACKING_OFF and (last or stages[0][0] < limit):
            time, stage = stages.pop(0)
            yield (min(time, end) if attempt.cause else time), f"  {stage}"
        if attempt.cause:
            yield end, f"  {which}{_failure(attempt)}"
            if not attempt.hedge or record.took_over(number - 1):
                yield end, f"  {_decision(record, attempt)}"
        elif attempt.lost:
            yield end, f"  {which}lost, and was closed; {attempt.discarded} bytes were in vain"
        elif record.upstream:
            yield end, f"  {which}complete: HTTP {attempt.status}, {attempt.bytes} bytes"
    for time, stage in stages:
        yield max(time, end), stage.replace("_", " ")
    if record.reason and not (record.attempts and _given_up_at(record.attempts[record.answering])):
        yield record.duration, f"given up: {_because(record.reason)}"
    if record.detached is not None:
        yield record.detached, "the client left; the generation went on"


def _failure(attempt: AttemptRecord) -> str:
    status = f"HTTP {attempt.status}" if attempt.cause is Cause.STATUS else attempt.cause
    what = " ".join(filter(None, (status, attempt.code)))
    kind = "cut" if attempt.transient else "error"
    return f"{kind}: {what} in phase {attempt.phase}, after {attempt.age:.3f}s and {attempt.bytes} bytes"


def _decision(record: Record, attempt: AttemptRecord) -> str:
    if attempt.retried:
        why = (
            "the failure is transient, and a retry is safe" if attempt.transient else "another try may answer"
        )
        return f"re-issued: {why}" + f"; {attempt.discarded} bytes were in vain" * bool(attempt.discarded)
    return f"not re-issued: {_because(record.reason)}" if record.reason else "not re-issued"


def _given_up_at(attempt: AttemptRecord) -> bool:
    return attempt.cause is not None and not attempt.retried


def _because(reason: Reason) -> str:
    return _REASONS.get(reason) or f"retry.{reason} was used up"
