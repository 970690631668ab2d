"""Metrics for who used the proxy, and for the tokens that providers used and wasted on their behalf."""

from unbroken.config import Config
from unbroken.telemetry.metrics import Metrics, start_at_zero
from unbroken.telemetry.record import Observer, Outcome, Record

_KINDS = ("input", "output")


class Spending(Observer):
    def __init__(self, metrics: Metrics) -> None:
        labels = ("route", "caller", "kind")
        self._requests = metrics.counter("caller_requests", "Named callers' requests.", "caller", "outcome")
        self._used = metrics.counter("used_tokens", "Tokens that providers reported for answers.", *labels)
        self._wasted = metrics.counter("wasted_tokens", "An estimate of tokens spent in vain.", *labels)

    def expect(self, config: Config) -> None:
        routes = [route.label for route in config.routes.values()]
        start_at_zero(self._requests, config.access_tokens, [Outcome.OK])
        for counter in (self._used, self._wasted):
            start_at_zero(counter, routes, ("", *config.access_tokens), _KINDS)

    def finished(self, record: Record) -> None:
        if record.caller:
            self._requests.labels(record.caller, record.outcome).inc()
        if not (record.usage and record.attempts):
            return
        reported = max(record.usage.input_tokens or 0, 0), max(record.usage.output_tokens or 0, 0)
        for kind, tokens, again in zip(_KINDS, reported, _repeats(record), strict=True):
            labels = record.route, record.caller, kind
            (self._wasted if record.outcome is Outcome.FAILED else self._used).labels(*labels).inc(tokens)
            if again:
                self._wasted.labels(*labels).inc(round(tokens * again))


def _repeats(record: Record) -> tuple[int, float]:
    """How many times over the other attempts read the last one's input, and wrote its output.

    A stream reports its usage at its end, so a cut one is measured by the answer that replaced it.
    """
    answer = record.attempts[record.answering]
    others = [attempt for attempt in record.attempts if attempt is not answer]
    readings = sum(bool(attempt.discarded) or attempt.first_output is not None for attempt in others)
    return readings, sum(attempt.discarded for attempt in others) / answer.bytes if answer.bytes else 0
