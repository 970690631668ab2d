"""How far a running turn is. Model output is progress; bytes of any kind only show that the line is up."""

import time

import msgspec

from unbroken.server.turn import Turn
from unbroken.telemetry.record import Record, Stage


class Progress(msgspec.Struct):
    id: str
    route: str
    model: str
    stage: Stage
    attempt: int
    upstream: str | None
    age: float
    bytes: int


class Checkpoint(Progress):
    output_advanced: bool = False
    connection_alive: bool = False
    since_output: float | None = None
    """Seconds; None if this attempt has had none."""
    since_bytes: float | None = None


def progress(record: Record) -> Progress:
    attempt = record.attempts[-1] if record.attempts else None
    return Progress(
        record.id,
        record.route,
        record.model,
        record.stages[-1][1] if record.stages else Stage.WAITING,
        len(record.attempts),
        attempt.upstream if attempt else None,
        round(time.time() - record.time, 3),
        attempt.bytes if attempt else 0,
    )


def checkpoint(turn: Turn, since: float, now: float) -> Checkpoint:
    """What happened after `since`. Both times are the event loop's."""
    point, run = Checkpoint(*msgspec.structs.astuple(progress(turn.record))), turn.run
    if run is None or run.answer is None:
        return point
    # The watchdog counts from the attempt's start, and from its headers, before anything has come.
    watchdog, streamed = run.watchdog, run.relay.situation().streaming
    if run.record.first_output is not None if streamed else run.record.bytes:
        point.output_advanced = watchdog.last_output > since
        point.since_output = round(max(now - watchdog.last_output, 0), 3)
    heard = max(watchdog.last_bytes, watchdog.last_output)
    point.connection_alive = heard > since
    point.since_bytes = round(max(now - heard, 0), 3)
    return point
