"""A long wait must not cost a request what it would have had without one."""

import asyncio

import pytest

from tests.recovery.test_errors import error
from tests.support.programs import free_port
from tests.support.rig import ANSWER, CALL, again
from tests.support.simulation import REFUSED, RESET, Pause, World, play, says
from tests.upstreams.test_credentials import RENEWS, REVOKED, SPENT, pool
from tests.upstreams.test_foreign_thinking import foreign, rejection
from unbroken.faults.provider import TOKEN_COUNT, Act, Provider
from unbroken.faults.scripts import APIS
from unbroken.recovery.messages import Slept

GOOD = says("chat", ANSWER)
CLAUDE_CODE, CODEX = "claude-cli/2.1.358", "codex_exec/0.177.3"
RENEWS_SOON = error(429, type="usage_limit_reached", resets_in_seconds=30)


def ride_out(trouble, seconds, seed=0, **route):
    world = World(seed=seed, **route)
    return world.play(lambda _: trouble if world.now < seconds else GOOD, agent=CLAUDE_CODE)


@pytest.mark.parametrize(("trouble", "share"), [([REFUSED], 0), (error(529), 1 / 8)])
@pytest.mark.parametrize("seconds", [30, 45, 100, 240])
def test_a_request_is_back_within_four_seconds_or_a_share_of_the_outage(trouble, share, seconds):
    for seed in range(10):
        played = ride_out(trouble, seconds, seed)
        assert played.result.says(ANSWER)
        assert played.record.attempts[-1].start < seconds + max(4, share * seconds) + 0.1
        assert len(played.requests) <= 8 + seconds / 2.5


@pytest.mark.parametrize("trouble", [error(429), error(529)])
def test_the_pause_grows_to_a_chosen_max_backoff(trouble):
    played = ride_out(trouble, 200, retry={"max_backoff": "1m"})
    *_, before, last = played.record.attempts
    assert played.result.says(ANSWER)
    assert 30 <= last.start - before.start <= 60


@pytest.mark.parametrize("outage", [[REFUSED], error(529), error(429)])
@pytest.mark.parametrize("refusals", [4, 7])
@pytest.mark.parametrize("how", [RESET, None])
def test_an_outage_leaves_a_request_its_retries_for_a_cut(outage, refusals, how):
    cut, whole = says("chat", CALL, "thinking", how), says("chat", again(CALL))
    played = World(hold="all").play(*[outage] * refusals, cut, whole, agent=CLAUDE_CODE)
    assert played.result.says(CALL)
    played = World(hold="all").play(*[outage] * refusals, cut, agent=CLAUDE_CODE)
    assert (played.record.reason, len(played.requests)) == ("regenerations", refusals + 5)


@pytest.mark.parametrize(("upstreams", "refusal"), [(pool(2), SPENT), (2, error(400))])
def test_an_upstream_that_drops_out_during_an_outage_does_not_end_the_wait(upstreams, refusal):
    world = World(upstreams)

    def script(request):
        return refusal if request.upstream and world.now > 30 else GOOD if world.now > 100 else error(529)

    assert world.play(script, agent=CLAUDE_CODE).result.says(ANSWER)


@pytest.mark.parametrize("outage", [[REFUSED], error(529), error(429)])
def test_stalls_use_up_the_attempts_though_they_alternate_with_an_outage(outage):
    played = World(2).play(lambda request: [200] if request.upstream else outage, agent=CLAUDE_CODE)
    assert (played.record.reason, played.requests.count(1)) == ("attempts", 5)


@pytest.mark.parametrize("agent", [CLAUDE_CODE, CODEX])
def test_slow_errors_end_within_the_wait(agent):
    played = World().play([Pause(340), *error(504)], agent=agent)
    assert played.record.reason == "wait"
    assert 340 + 900 - 340 < played.seconds <= 340 + 900


@pytest.mark.parametrize("agent", [CLAUDE_CODE, CODEX])
def test_silences_that_a_reset_ends_use_up_the_attempts(agent):
    played = World().play([200, Pause(300), RESET], agent=agent)
    assert played.record.reason == "attempts"
    assert len(played.requests) == 5


def test_slow_failures_are_an_outage_for_as_long_as_the_wait():
    assert ride_out([Pause(21), *error(504)], 290).result.says(ANSWER)


@pytest.mark.parametrize(
    ("long_attempt", "happens"),
    [
        (says("chat", CALL, "thinking", RESET, {0: 320}), []),
        ([200], []),
        ([200, Pause(320), RESET], [(320, Slept(315))]),
    ],
    ids=["thinking", "stall", "sleep"],
)
def test_the_time_since_an_earlier_failure_does_not_shorten_an_outage(long_attempt, happens):
    outage = [[Pause(21), *error(504)]] * 8
    world = World(hold="all")
    played = world.play(error(529), long_attempt, *outage, GOOD, agent=CLAUDE_CODE, happens=happens)
    assert played.result.says(ANSWER)


def test_a_limited_key_gives_its_attempt_back_only_once():
    played = World(pool(4)).play(*[error(429)] * 4, [200], agent=CLAUDE_CODE)
    assert (played.record.reason, len(played.requests)) == ("attempts", 4 + 5)


async def test_an_outage_leaves_a_request_its_retry_without_foreign_thinking(start):
    acts = *[Act(status=503)] * 6, rejection("responses"), Act(ANSWER)
    rig = await start(*acts, retry={"backoff": "1ms"}, breaker={"cooldown": "1ms"})
    assert (await rig.ask("responses", {"User-Agent": CODEX}, **foreign("responses"))).says(ANSWER)


@pytest.mark.parametrize("other", [REVOKED, SPENT, RENEWS])
@pytest.mark.parametrize("route", [{"upstreams": pool(2)}, {"upstreams": 2, "fallback_on": "quota"}])
def test_a_limit_that_ends_within_the_wait_is_waited_for_when_the_rest_fail(route, other):
    played = play(RENEWS_SOON, other, GOOD, **route)
    assert (played.requests, played.result.says(ANSWER), played.seconds > 30) == ([0, 1, 0], True, True)


@pytest.mark.parametrize("limit", [RENEWS, SPENT])
@pytest.mark.parametrize("order", [1, -1])
def test_a_revoked_key_does_not_hide_another_keys_limit(limit, order):
    played = play(*[limit, REVOKED][::order], upstreams=pool(2))
    assert (played.status, played.result.body) == (429, limit[1])


@pytest.mark.parametrize("first", [SPENT, error(500)])
def test_codex_is_not_kept_for_ever_by_a_fallback_that_is_off(first):
    world = World(2, fallback_on="quota")

    def script(request):
        assert world.now < 1000, "the turn hangs"
        return [REFUSED] if request.upstream else first

    assert world.play(script, agent=CODEX).result.loud


@pytest.mark.parametrize("keys", [(SPENT, REVOKED), (REVOKED, SPENT), (REVOKED, REVOKED), (SPENT, SPENT)])
def test_codex_is_not_kept_for_ever_once_the_network_is_back_and_every_key_is_dead(keys):
    world = World([*pool(2), "https://fallback.test"])

    def script(request):
        assert world.now < 1000, "the turn hangs"
        return [REFUSED] if world.now < 30 or request.upstream == 2 else keys[request.upstream]

    assert world.play(script, agent=CODEX).result.loud


@pytest.mark.parametrize("fallback", [[REFUSED], error(500)])
def test_codex_outlasts_a_lost_network_in_a_chain_too(fallback):
    world = World(2, retry={"wait": "10s"})

    def script(request):
        return GOOD if world.now > 1000 else fallback if request.upstream else [REFUSED]

    assert world.play(script, agent=CODEX).result.says(ANSWER)


@pytest.mark.parametrize("lost_for", [*range(200, 4000, 200), 6000, 50_000])
def test_a_fallback_that_stalls_does_not_hide_from_codex_that_the_network_is_back(lost_for):
    world = World(2)

    def script(request):
        return [200] if request.upstream else GOOD if world.now > lost_for else [REFUSED]

    played = world.play(script, agent=CODEX)
    assert (played.result.says(ANSWER), played.seconds < lost_for + 31) == (True, True)


@pytest.mark.parametrize("timer", ["first_output", "silence"])
def test_a_slow_fallback_outgrows_a_short_timer_while_codex_waits_for_the_network(timer):
    world = World(2, timeouts={timer: "20s"})

    def script(request):
        return [200, Pause(200), *GOOD[1:]] if request.upstream else GOOD if world.now > 5000 else [REFUSED]

    played = world.play(script, agent=CODEX)
    assert (played.result.says(ANSWER), played.record.upstream) == (True, "upstream1.test")


async def test_a_gateway_that_cannot_count_tokens_holds_up_neither_the_count_nor_a_turn(start):
    provider = Provider(lambda got: Act(status=500) if got.counts_tokens else Act(ANSWER))
    rig, agent = await start(provider), {"User-Agent": CLAUDE_CODE}
    request = APIS["anthropic"].request | {"stream": False}
    async with asyncio.timeout(10):
        counts = [
            rig.send("POST", "/v1/messages/count_tokens", json=request, headers=agent) for _ in range(3)
        ]
        assert [count.status for count in await asyncio.gather(*counts)] == [500] * 3
    assert (await rig.ask("anthropic", agent)).says(ANSWER)
    assert not (await rig.record(4)).attempts[0].probe


@pytest.mark.parametrize(
    ("method", "path", "waits"),
    [
        ("GET", "/", False),
        ("GET", "/v1/models", False),
        ("GET", "/v1/models/scripted", False),
        ("GET", "/api/tags", False),
        ("POST", "/api/show", False),
        ("GET", "/v1/batches/batch_1", True),
        ("GET", "/v1beta/models/veo/operations/1", True),
    ],
)
async def test_a_program_that_asks_after_a_server_soon_learns_that_it_is_down(start, method, path, waits):
    rig = await start(*[Act(status=503)] * 2, Act(body=b"{}"))
    assert (await rig.send(method, path)).status == (200 if waits else 503)
    assert (await rig.record()).reason == (None if waits else "clients_remedy")


@pytest.mark.parametrize("fallbacks", [0, 2])
@pytest.mark.parametrize(
    "path", ["/v1/messages/count_tokens", "/v1/responses/input_tokens", "/v1beta/models/m:countTokens"]
)
async def test_failing_counts_leave_the_shared_retries_to_turns(start, path, fallbacks):
    down = Act(status=500)
    rig = await start(down, fallbacks=[[down]] * fallbacks, retry={"backoff": "1ms"})
    async with asyncio.timeout(10):
        await rig.send("POST", path, json={"model": "m"}, headers={"User-Agent": CLAUDE_CODE})
    assert rig.requests == [2, *[1] * fallbacks]  # these are free


@pytest.mark.parametrize(("seconds", "status", "requests"), [("0", 200, 2), ("30", 429, 1), ("200", 429, 1)])
async def test_a_count_waits_only_for_a_short_rate_limit(start, seconds, status, requests):
    rig = await start(Act(status=429, headers={"Retry-After": seconds}), TOKEN_COUNT)
    async with asyncio.timeout(10):
        count = await rig.send(
            "POST", "/v1/messages/count_tokens", json={"model": "m"}, headers={"User-Agent": CLAUDE_CODE}
        )
    assert (count.status, rig.requests) == (status, [requests])


async def test_a_count_does_not_wait_for_the_network_even_for_codex(start):
    rig = await start(f"http://127.0.0.1:{free_port()}", retry={"backoff": "1ms"})
    async with asyncio.timeout(10):
        count = await rig.send(
            "POST", "/v1/responses/input_tokens", json={"model": "m"}, headers={"User-Agent": CODEX}
        )
    assert count.status == 502
