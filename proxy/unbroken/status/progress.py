"""How far a running turn is. Model output is progress; bytes of any kind only show that the line is up."""

import time

import msgspec

from unbroken.telemetry.record import Record, Stage
from unbroken.transport.driver import Driver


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
    white_space: bool = False
    """The model has been writing nothing else for long, which counts as silence."""
    opaque: bool = False
    """The body is no stream of a known API, so its output cannot be told from keep-alives."""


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


def checkpoint(driver: Driver, since: float, now: float) -> Checkpoint:
    """What happened after `since`. Both times are the event loop's."""
    point, attempt = Checkpoint(*msgspec.structs.astuple(progress(driver.record))), driver.turn.attempt
    if attempt is None or not attempt.status:
        return point
    # The watchdog counts from the attempt's start, and from its headers, before anything has come.
    watchdog = attempt.watchdog
    point.opaque = not attempt.expects_events
    if attempt.stream and attempt.has_output:
        point.white_space = attempt.stream.white_space.endless
        attempt.stream.sample()  # by itself, the turn looks for white space less often than we report
        point.output_advanced = watchdog.last_output > since
        point.since_output = round(max(now - watchdog.last_output, 0), 3)
    heard = max(watchdog.last_bytes, watchdog.last_output)
    point.connection_alive = heard > since
    point.since_bytes = round(max(now - heard, 0), 3)
    return point
