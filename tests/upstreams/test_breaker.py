import random

import pytest

from unbroken.recovery.policy import BreakerPolicy
from unbroken.upstreams.breaker import Breaker, Result
from unbroken.upstreams.health import MOST_ENTRIES, Health, Target


class Clock:
    now = 100.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def breaker(clock):
    return Breaker(BreakerPolicy(), clock)


def settle(breaker, result, requests):
    for request in requests:
        breaker.settle(breaker.admit(str(request)), result)


def test_five_failures_in_a_row_open_it(breaker):
    settle(breaker, Result.BAD, "abcd")
    settle(breaker, Result.GOOD, "e")
    settle(breaker, Result.BAD, "fghi")
    settle(breaker, Result.NEUTRAL, "j" * 50)
    assert breaker.state == "closed"
    settle(breaker, Result.BAD, "k")
    assert (breaker.state, breaker.open_until) == ("open", 102)


def test_one_request_cannot_open_it(breaker):
    settle(breaker, Result.BAD, "a" * 50)
    assert breaker.state == "closed"
    settle(breaker, Result.BAD, "b")
    assert breaker.state == "open"


def test_a_failure_rate_opens_it_without_a_streak(breaker):
    for request in range(9):
        settle(breaker, Result.GOOD, [request])
        settle(breaker, Result.BAD, [request])
    assert breaker.state == "closed"
    settle(breaker, Result.GOOD, "a")
    settle(breaker, Result.BAD, "b")
    assert breaker.state == "open"


def test_old_results_leave_the_window(breaker, clock):
    for request in range(30):
        clock.now += 10
        settle(breaker, Result.GOOD, [request])
        settle(breaker, Result.BAD, [request])
    assert breaker.state == "closed"


def test_the_cooldown_doubles_to_ten_seconds_and_a_passed_probe_resets_it(breaker, clock):
    settle(breaker, Result.BAD, "abcde")
    cooldowns = []
    for _ in range(6):
        cooldowns.append(breaker.open_until - clock.now)
        clock.now = breaker.open_until
        settle(breaker, Result.BAD, "p")
    assert cooldowns == [2, 4, 8, 10, 10, 10]

    clock.now = breaker.open_until
    probe = breaker.admit("p")
    assert (probe.probe, breaker.state, breaker.open_until - clock.now) == (True, "half-open", 5)
    breaker.accept(probe)
    assert breaker.state == "closed"
    settle(breaker, Result.BAD, "abcde")
    assert breaker.open_until - clock.now == 2


def test_a_probe_that_learns_nothing_makes_way_for_the_next(breaker, clock):
    settle(breaker, Result.BAD, "abcde")
    clock.now = breaker.open_until
    settle(breaker, Result.NEUTRAL, "p")
    assert (breaker.state, breaker.open_until) == ("half-open", 0)


def test_a_late_result_changes_nothing(breaker, clock):
    early_good, early_bad = breaker.admit("x"), breaker.admit("y")
    settle(breaker, Result.BAD, "abcde")
    breaker.settle(early_good, Result.GOOD)
    assert breaker.state == "open"
    clock.now = breaker.open_until
    probe = breaker.admit("p")
    breaker.settle(early_bad, Result.BAD)
    breaker.accept(probe)
    assert breaker.state == "closed"


@pytest.mark.parametrize("at_once", [1, 10, 1000, 5000])
def test_one_percent_of_cuts_never_opens_it_even_when_they_all_come_before_any_success(clock, at_once):
    rng, opened = random.Random(at_once), []
    breaker = Breaker(BreakerPolicy(), clock, opened.append)
    for wave in range(20_000 // at_once):
        permits = [breaker.admit(f"{wave}.{n}") for n in range(at_once)]
        for permit in permits:
            breaker.accept(permit)
        for cut, permit in sorted(((rng.random() < 0.01, p) for p in permits), key=lambda pair: -pair[0]):
            breaker.settle(permit, Result.BAD if cut else Result.GOOD)
    assert not opened


@pytest.mark.parametrize(("before", "after", "wait"), [(30, 60, 30), (3600, 2, 2)])
def test_a_reload_leaves_it_open_for_no_longer_than_either_cooldown(clock, before, after, wait):
    health, target = Health(clock), Target("route", "upstream", "model")
    settle(health.breaker(target, BreakerPolicy(cooldown=before)), Result.BAD, "abcde")
    breaker = health.breaker(target, BreakerPolicy(cooldown=after))
    assert (breaker.state, breaker.open_until - clock.now) == ("open", wait)
    clock.now = breaker.open_until
    settle(breaker, Result.BAD, "p")
    assert breaker.open_until - clock.now == min(2 * after, max(after, 10))


def test_the_table_of_breakers_is_bounded(clock):
    health = Health(clock)
    for model in range(MOST_ENTRIES * 2):
        health.breaker(Target("route", "upstream", str(model)), BreakerPolicy())
    assert len(list(health.breakers())) == MOST_ENTRIES
