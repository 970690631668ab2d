"""A second attempt, beside one that has been silent for long."""

from msgspec.structs import replace

from unbroken.recovery.attempt import NOT_A_STREAM, Attempt
from unbroken.recovery.failures import Cause, Failure, Verdict
from unbroken.recovery.memory import Share
from unbroken.recovery.messages import Answered, Ended, Unanswered
from unbroken.recovery.report import AttemptRecord
from unbroken.recovery.setting import Setting


class Hedge:
    """It is read apart from the client's stream. If it wins, the turn hears again all that it has `heard`."""

    def __init__(
        self, number: int, upstream: int, setting: Setting, record: AttemptRecord, now: float
    ) -> None:
        apart = replace(setting, api=setting.api.apart())
        self.attempt = Attempt(number, setting.candidates[upstream], None, apart, record, now)
        self.upstream = upstream
        self.heard: list[Answered | bytes | Ended] = []
        self.failure: Failure | None = None
        self.share = Share(setting.held)
        self._complete = False
        self._setting = setting

    def hear(self, news: Answered | Unanswered | bytes | Ended, now: float) -> None:
        attempt = self.attempt
        if isinstance(news, Unanswered):
            self.failure = news.failure
            return
        self.heard.append(news)
        if isinstance(news, Answered):
            attempt.begin(news, replaces_a_200=True, now=now)
        elif isinstance(news, bytes):
            attempt.feed(news, now)
            attempt.note_output(now)
        if attempt.record.bytes > self._setting.limits.hold_size:
            self.failure = Failure(Cause.OVERSIZE, Verdict.PERMANENT, code="hold_size")
        elif self.share.resize(attempt.record.bytes + sum(attempt.held)) > self._setting.limits.holds_size:
            self.failure = Failure(Cause.OVERSIZE, Verdict.PERMANENT, code="holds_size")
        elif isinstance(news, Ended) or attempt.over:
            _, failure = attempt.end(news.cut if isinstance(news, Ended) else None)
            self.failure = failure or (None if attempt.stream else NOT_A_STREAM)
            self._complete = True

    def afresh(self, now: float) -> Attempt:
        """The same attempt, for the client's stream, before it has heard anything."""
        apart = self.attempt
        apart.record.bytes = 0
        attempt = Attempt(apart.number, apart.candidate, None, self._setting, apart.record, apart.started)
        attempt.watchdog.excuse(now - apart.started, now)
        return attempt

    def beats(self, original: Attempt) -> bool:
        """Before any output, the first to produce some wins. Later, a hedge wins only by completing."""
        whole = self._complete or self.attempt.is_whole
        return whole or (self.attempt.has_output and not original.has_output)
