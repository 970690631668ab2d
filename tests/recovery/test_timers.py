import math

import pytest

from unbroken.recovery.plan import backoff
from unbroken.recovery.policy import Retry, Timeouts
from unbroken.recovery.timers import Pacer, Situation, Watchdog


@pytest.mark.parametrize(
    ("situation", "stalls", "deadline"),
    [
        (Situation(), 0, (360, "silence")),
        (Situation(flowing=True, produced=True), 0, (120, "idle")),
        (Situation(flowing=True, produced=True), 1, (240, "idle")),
        (Situation(flowing=True, produced=True, retry_possible=False), 0, (720, "silence")),
        (Situation(complete=True, retry_possible=False), 0, (120, "idle")),
        (Situation(flowing=True, retry_possible=False), 1, (1440, "silence")),
        (Situation(streaming=False), 0, (3600, "progress")),
        (Situation(decided=True), 2, (10, "idle")),
    ],
)
def test_silence(situation, stalls, deadline):
    assert Watchdog(Timeouts(), stalls, now=0).deadline(situation) == deadline


@pytest.mark.parametrize(("hidden", "deadline"), [(False, 900), (True, 3600)])
def test_pings_are_not_progress(hidden, deadline):
    watchdog = Watchdog(Timeouts(), 0, now=0)
    watchdog.last_bytes = deadline - 1
    assert watchdog.deadline(Situation(hidden_thinking=hidden)) == (deadline, "progress")


def test_first_output_fires_only_when_another_attempt_is_possible_and_nothing_has_begun():
    watchdog = Watchdog(Timeouts(first_output=8), 0, now=0)
    assert watchdog.deadline(Situation()) == (8, "first_output")
    for situation in (
        Situation(retry_possible=False),
        Situation(produced=True),
        Situation(hidden_thinking=True),
    ):
        assert watchdog.deadline(situation)[1] == "silence"


def test_keepalives():
    pacer = Pacer(540, now=0)
    assert pacer.keepalive_at(True, 0) == math.inf
    pacer.retrying = True
    assert pacer.keepalive_at(True, 0) == 50
    pacer.accepted = True
    assert pacer.keepalive_at(True, 0) == 15
    assert pacer.keepalive_at(False, provider_heard=0) == math.inf
    assert pacer.keepalive_at(False, provider_heard=3) == 15


def test_backoff_doubles_up_to_its_limit_with_jitter():
    assert [backoff(Retry(), n, 1) for n in (1, 2, 3, 6, 7, 5000)] == [1, 2, 4, 32, 32, 32]
    assert backoff(Retry(), 3, 0) == 2
