"""A client that gives up on a short silence, and says so, as the vendors' Python SDKs do."""

from itertools import pairwise

import pytest
from multidict import CIMultiDict

from tests.recovery.test_errors import error
from tests.support.rig import ANSWER, CALL, again
from tests.support.simulation import Pause, World, message, says
from unbroken.agents import Request, profile_for


def sdk(timeout):
    return profile_for(Request(CIMultiDict({"x-stainless-read-timeout": str(timeout)})))


def longest_silence(played):
    return max(b - a for a, b in pairwise([0, *(seconds for seconds, _ in played.writes)]))


def slowly(script):
    return [Pause(3) if isinstance(step, Pause) else step for step in script]


@pytest.mark.parametrize("api", ["chat", "anthropic", "responses"])
@pytest.mark.parametrize("timeout", [5, 10.0])
def test_a_held_call_does_not_time_it_out(api, timeout):
    played = World().play(slowly(says(api, CALL)), api=api, agent=sdk(timeout))
    assert played.result.says(CALL)
    assert played.requests == [0]
    assert longest_silence(played) < timeout


@pytest.mark.parametrize("at", ["headers", "thinking"])
def test_a_stall_is_retried_when_it_would_have_retried(at):
    played = World().play(says("chat", ANSWER, at, None), says("chat", again(ANSWER)), agent=sdk(30))
    assert played.result.says(ANSWER)
    assert played.seconds < 31


def test_a_timer_that_the_user_has_set_stands():
    world = World(timeouts={"idle": "100s"})
    played = world.play(says("chat", ANSWER, "thinking", None), says("chat", again(ANSWER)), agent=sdk(30))
    assert played.record.attempts[1].start > 100


@pytest.mark.parametrize("streaming", [True, False])
def test_a_lasting_error_arrives_before_it_times_out(streaming):
    played = World().play(message(b"{}", 529), streaming=streaming, agent=sdk(10))
    assert played.status == 529
    assert 7 < played.seconds < 10


def test_a_longer_wait_of_the_users_keeps_its_stream_alive():
    world = World(retry={"wait": "2m"})
    played = world.play(
        lambda _: message(b"{}", 529) if world.now < 100 else says("chat", ANSWER), agent=sdk(10)
    )
    assert played.result.says(ANSWER)
    assert longest_silence(played) < 10


@pytest.mark.parametrize("said", ["", "None", "NOT_GIVEN", "nan", "inf", "-3", "0", "0.001"])
def test_what_is_no_usable_time_changes_nothing(said):
    assert sdk(said) == profile_for(Request({}))


def times_out_at(played, timeout):
    times = [0, *(seconds for seconds, _ in played.writes)]
    return next(a + timeout for a, b in pairwise(times) if b - a > timeout)


@pytest.mark.parametrize(("timeout", "by"), [(10, 45), (600, 1100)])
def test_a_stall_that_lasts_is_not_hidden_from_it_for_long(timeout, by):
    played = World().play([200], agent=sdk(timeout))
    assert times_out_at(played, timeout) < by


def test_it_is_kept_alive_while_a_second_attempt_writes():
    played = World(retry={"wait": 0}).play(
        says("chat", ANSWER, "thinking", None), slowly(says("chat", again(ANSWER))), agent=sdk(10)
    )
    assert played.result.says(ANSWER)
    assert longest_silence(played) < 10


@pytest.mark.parametrize("client", [sdk(600), "unknown/1.0"])
def test_slow_errors_end_in_a_status_on_which_it_retries(client):
    played = World().play([Pause(30), *error(504)], agent=client)
    assert (played.status, played.requests) == (504, [0, 0])


@pytest.mark.parametrize(
    ("pause", "retries", "stream", "status"),
    [(20, 0, False, 429), (20, 2, False, 200), (20, 0, True, 429), (5, 0, False, 200)],
)
def test_a_pause_that_would_leave_too_little_of_its_time_out_is_its_own(pause, retries, stream, status):
    headers = CIMultiDict({"x-stainless-timeout": "30", "x-stainless-retry-count": str(retries)})
    client = profile_for(Request(headers, field={"stream": stream}.get))
    played = World().play(error(429, {"Retry-After": str(pause)}), says("chat", ANSWER), agent=client)
    assert played.status == status


def test_a_pause_that_it_would_not_find_stays_ours():
    client = profile_for(Request(CIMultiDict({"x-stainless-timeout": "30", "x-stainless-retry-count": "0"})))
    limited = error(429, message="Please try again in 12 seconds.")
    assert World().play(limited, says("chat", ANSWER), agent=client).status == 200


@pytest.mark.parametrize("seed", range(5))
def test_slow_errors_hold_a_batch_up_no_longer_than_its_own_retries(seed):
    world, ended = World(seed=seed), []
    slow_error, slow_answer = [Pause(8), *error(503)], [Pause(25), *says("chat", ANSWER)]
    for _ in range(20):
        world.start(lambda _: slow_error if world.now < 16 else slow_answer, then=ended.append)
    world.run()
    assert max(played.record.attempts[-1].start for played in ended) < 18


@pytest.mark.parametrize("seed", range(5))
def test_an_outage_of_a_second_holds_a_batch_up_no_longer_than_its_own_retries(seed):
    world, ended = World(seed=seed), []
    for _ in range(20):
        world.start(lambda _: error(503) if world.now < 1 else says("chat", ANSWER), then=ended.append)
    world.run()
    assert [played.record.outcome for played in ended] == ["recovered"] * 20
    assert max(played.record.attempts[-1].start for played in ended) < 1.8


def test_googles_sdk_gets_the_providers_error_before_its_time_out():
    client = profile_for(Request(CIMultiDict({"x-server-timeout": "10"})))
    world = World()
    played = world.play(lambda _: error(503), agent=client)
    assert played.status == 503
    assert played.record.attempts[-1].start < 9
