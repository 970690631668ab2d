"""Waiting out outages, what a client is told when the wait ends, and the advice for a lost turn."""

import asyncio
import json

import pytest

from tests.support.agents import CODEX_EXEC, offering_tools
from tests.support.programs import free_port
from tests.support.rig import ANSWER, CALL, NO_REWRITE, until
from unbroken.config import Address
from unbroken.faults.provider import Act, Fault, Provider
from unbroken.faults.scripts import Reply
from unbroken.faults.serving import serving
from unbroken.journal.advice import advise, remedy_for
from unbroken.recovery import pacing

OVERLOADED = Act(status=529, body=b'{"type":"error","error":{"type":"overloaded_error","message":"Busy"}}')
LONG_ANSWER = Reply(text="All work and no play. " * 60)
QUICK = {"backoff": "1ms", "max_backoff": "5ms"}


@pytest.fixture
def early_keepalives(monkeypatch):
    monkeypatch.setattr(pacing, "KEEPALIVE_EVERY", 0.02)
    monkeypatch.setattr(pacing, "EARLY_HEADERS_AFTER", 0.02)


def nowhere():
    return f"http://127.0.0.1:{free_port()}"


@pytest.mark.parametrize(
    ("trouble", "kind"),
    [(Act(status=429), "api_error"), (OVERLOADED, "overloaded_error")],
)
async def test_only_an_overload_is_called_one_in_an_event(start, early_keepalives, trouble, kind):
    rig = await start(trouble, retry={"backoff": "100ms", "wait": "300ms"})
    result = await rig.ask("anthropic")
    error = json.loads(result.body.rpartition(b"data: ")[2])["error"]
    assert (result.status, result.loud, error["type"]) == (200, True, kind)
    assert error["message"].endswith("Try your request again.") == (kind == "api_error")


async def test_a_lost_network_after_early_headers_is_a_plain_break(start, early_keepalives):
    result = await (await start(nowhere(), retry={"backoff": "100ms", "wait": "300ms"})).ask("anthropic")
    assert result.aborted
    assert result.heard.error is None


async def test_codex_is_kept_for_as_long_as_the_network_is_down(start):
    port = free_port()
    rig = await start(f"http://127.0.0.1:{port}", retry=QUICK | {"wait": "1ms"}, breaker={"cooldown": "1ms"})
    assert (await rig.ask("responses")).status == 502
    asking = asyncio.create_task(rig.ask("responses", CODEX_EXEC[0]))
    await until(lambda: any(len(turn.record.attempts) > 12 for turn in rig.proxy.turns.values()))
    async with serving(Provider.playing(Act(ANSWER)).handle, Address(port=port)):
        assert (await asking).says(ANSWER)


@pytest.mark.parametrize(("headers", "status"), [(CODEX_EXEC[0], 529), ({}, 200)])
async def test_codex_gets_no_headers_before_a_response_has_begun(start, early_keepalives, headers, status):
    rig = await start(OVERLOADED, retry={"backoff": "100ms", "wait": "300ms"})
    assert (await rig.ask("responses", headers)).status == status


def usage_limit(**fields):
    return Act(status=429, body=json.dumps({"error": {"type": "usage_limit_reached", **fields}}).encode())


async def test_a_usage_limit_that_resets_within_the_wait_is_waited_out(start):
    rig = await start(usage_limit(resets_in_seconds=0), Act(ANSWER), retry={"wait": "45s"})
    assert (await rig.ask("responses")).says(ANSWER)
    refused, answered = rig.provider.received
    assert answered.time - refused.time > 0.99


@pytest.mark.parametrize(
    ("fields", "flag"),
    [
        ({"resets_in_seconds": 9000}, "--wait 3h"),
        ({"resets_in_seconds": 600000}, None),
        ({"retryDelay": "1s"}, None),
    ],
)
async def test_any_other_usage_limit_reaches_the_client_at_once(start, fields, flag):
    rig = await start(usage_limit(**fields), Act(ANSWER))
    assert ((await rig.ask("responses")).body, rig.requests) == (usage_limit(**fields).body, [1])
    remedy = remedy_for(await rig.record())
    assert (remedy and remedy.flag) == flag


async def test_a_usage_limit_falls_back_rather_than_wait_where_that_is_allowed(start):
    rig = await start(usage_limit(resets_in_seconds=30), fallbacks=[[Act(ANSWER)]], fallback_on="quota")
    assert ((await rig.ask("responses")).says(ANSWER), rig.requests) == (True, [1, 1])


def cut(reply, at):
    return Act(reply, Fault("reset", at))


# Each row: the provider's acts, settings that lose the turn, the advice, and the settings that follow it.
@pytest.mark.parametrize(
    ("acts", "settings", "advice", "advised"),
    [
        ([cut(LONG_ANSWER, "after_text"), Act(ANSWER)], {}, "--hold all would", {"hold": "all"}),
        (
            [cut(ANSWER, "text"), Act(ANSWER)],
            {"hold": "all", "top": {"limits": {"hold_size": 300}}},
            "a higher limits.hold_size would",
            {"top": {}},
        ),
        (
            [cut(CALL, "after_tool"), Act(CALL)],
            {"top": {"limits": {"hold_size": 300}}},
            "hold: all with a higher limits.hold_size would",
            {"hold": "all", "top": {}},
        ),
        (
            [cut(ANSWER, "text")] * 3 + [Act(ANSWER)],
            {"hold": "all", "retry": QUICK | {"regenerations": 2}},
            "a higher retry.regenerations might",
            {"retry": QUICK | {"regenerations": 3}},
        ),
        (
            [cut(ANSWER, "text"), Act(ANSWER)],
            {"hold": "all", "retry": QUICK | {"attempts": 1}},
            "a higher retry.attempts might",
            {"retry": QUICK},
        ),
        (
            [OVERLOADED, Act(ANSWER)],
            {"retry": {"backoff": "100ms", "wait": 0}},
            "a longer --wait might",
            {"retry": {"backoff": "100ms", "wait": "5s"}},
        ),
        (
            [Act(ANSWER)],
            {"top": {"limits": {"event_size": 50}}},
            "a higher limits.event_size would",
            {"top": {}},
        ),
    ],
)
async def test_following_the_advice_saves_the_turn(start, acts, settings, advice, advised):
    async def record_with(settings):
        rig = await start(*acts, **{"retry": QUICK, "breaker": {"cooldown": "1ms"}} | NO_REWRITE | settings)
        await rig.ask("chat", **offering_tools("chat"))
        return await rig.record()

    assert remedy_for(await record_with(settings)).saves("it") == f"{advice} have saved it"
    saved = await record_with(settings | advised)
    assert (saved.outcome in ("ok", "recovered"), remedy_for(saved)) == (True, None)


async def test_the_status_page_explains_a_text_past_its_lead_in(start):
    rig = await start(cut(LONG_ANSWER, "after_text"), **NO_REWRITE)
    await rig.ask("chat", **offering_tools("chat"))
    [advice] = advise([await rig.record()])
    assert advice.remedy.startswith("Text had passed its lead-in (500 characters or 3 s) before the cut.")


@pytest.mark.parametrize(
    ("act", "fields"),
    [(Act(status=401), {}), (cut(ANSWER, "thinking"), {"conversation": "conv_1"})],
    ids=["a permanent error", "side effects"],
)
async def test_no_setting_is_advised_where_none_helps(start, act, fields):
    rig = await start(act)
    assert (await rig.ask("responses", **fields)).loud
    assert remedy_for(await rig.record()) is None


async def test_an_sdks_time_out_bounds_the_wait_of_its_other_calls_too(start):
    rig = await start(Act(status=429, headers={"Retry-After": "25"}))
    async with asyncio.timeout(10):
        answer = await rig.send("POST", "/v1/embeddings", json={}, headers={"X-Stainless-Read-Timeout": "5"})
    assert (answer.status, rig.requests) == (429, [1])
