import math

import pytest

from unbroken.recovery.chain import backoff
from unbroken.recovery.pacing import Pacer
from unbroken.recovery.policy import RetryPolicy, Timeouts
from unbroken.recovery.profile import Profile
from unbroken.recovery.timers import Situation, Watchdog


@pytest.mark.parametrize(
    ("situation", "stalls", "second_attempt", "end"),
    [
        (Situation(), 0, 360, 3600),
        (Situation(flowing=True, produced=True), 0, 120, 3600),
        (Situation(flowing=True, produced=True), 1, 240, 3600),
        (Situation(flowing=True, white_space=True), 0, 120, 120),
        (Situation(reading_the_prompt=True), 0, math.inf, 3600),
        (Situation(complete=True), 0, math.inf, 120),
        (Situation(streaming=False), 0, math.inf, 3600),
        (Situation(decided=True), 2, math.inf, 10),
    ],
)
def test_silence(situation, stalls, second_attempt, end):
    watchdog = Watchdog(Timeouts(), stalls, now=0)
    assert watchdog.stall(situation)[0] == second_attempt
    assert watchdog.end(situation)[0] == end


@pytest.mark.parametrize(("hidden", "deadline"), [(False, (900, "progress")), (True, (3959, "silence"))])
def test_pings_are_not_progress_unless_the_model_is_thinking(hidden, deadline):
    watchdog = Watchdog(Timeouts(), 0, now=0)
    watchdog.last_bytes = 3599
    assert watchdog.stall(Situation(hidden_thinking=hidden)) == deadline


def test_first_output_fires_only_while_nothing_has_begun():
    watchdog = Watchdog(Timeouts(first_output=8), 0, now=0)
    assert watchdog.stall(Situation()) == (8, "first_output")
    assert watchdog.stall(Situation(produced=True)) == (360, "silence")


def test_keepalives():
    pacer = Pacer(540, Profile(), wait=900, now=0)
    assert pacer.keepalive_at(True, 0) == math.inf
    pacer.note_retry()
    assert pacer.keepalive_at(True, 0) == 50
    pacer.note_accepted()
    assert pacer.keepalive_at(True, 0) == 15
    assert pacer.keepalive_at(False, provider_heard=0) == math.inf
    assert pacer.keepalive_at(False, provider_heard=3) == 15


def test_backoff_doubles_up_to_its_limit_with_jitter():
    retry = RetryPolicy(backoff=1, max_backoff=32)
    assert [backoff(retry, n, 1) for n in (1, 2, 3, 6, 7, 5000)] == [1, 2, 4, 32, 32, 32]
    assert backoff(retry, 3, 0) == 2
