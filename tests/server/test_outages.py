"""The sixteen kinds of scenario in Failover Bench v0.1, under `hold: all` with one fallback.

Times are a tenth of that suite's, and so are our timeouts and backoff.
"""

import asyncio
import json
import time

import pytest

from tests.support.rig import stream_of
from unbroken.faults.provider import Act, Fault
from unbroken.faults.scripts import APIS, Piece, Reply
from unbroken.upstreams import breaker

SIXTY_WORDS = " ".join(f"word{n}" for n in range(60))
PRIMARY = Reply(text=SIXTY_WORDS, model="primary")
BACKUP = Reply(text=SIXTY_WORDS, model="backup", id="2")
PIECES = APIS["chat"].pieces(PRIMARY)


def refusal(code):
    return Act(status=400, body=json.dumps({"error": {"code": code, "message": "No."}}).encode())


def backup_that_rejects_prefill(received):
    return refusal("prefill") if received.json["messages"][-1]["role"] == "assistant" else Act(BACKUP)


@pytest.fixture
def chain(start):
    async def chain(*acts, **settings):
        rig = await start(
            *acts,
            fallbacks=[[Act(BACKUP)]],
            upstreams=[{}, {"model": "backup", "name": "backup"}],
            hold="all",
            fallback_on=["context_length"],
            retry={"backoff": "100ms"},
            timeouts={"first_output": "1s", "idle": "1s"},
            **settings,
        )
        rig.providers[1].script = backup_that_rejects_prefill
        return rig

    return chain


SCENARIOS = {
    "429 for good": ([Act(status=429)], [2, 1]),
    "500 once": ([Act(status=500), Act(PRIMARY)], [2, 0]),
    "503 for good": ([Act(status=503)], [2, 1]),
    "reset before headers": ([Act(fault=Fault("reset", "request")), Act(PRIMARY)], [2, 0]),
    "no response": ([Act(fault=Fault("stall", "request"))], [1, 1]),
    "slow first token": ([Act(PRIMARY, pace=2)], [1, 1]),
    "cut mid-answer": ([Act(PRIMARY, Fault("close", 41))], [2, 1]),
    "stall mid-answer": ([Act(PRIMARY, Fault("stall", 21))], [1, 1]),
    "malformed chunk": ([Act(pieces=[*PIECES[:9], Piece("text", b"data: {oops\n\n"), *PIECES[9:]])], [2, 1]),
    "context length": ([refusal("context_length_exceeded")], [1, 1]),
    "cut, and the fallback rejects prefill": ([Act(PRIMARY, Fault("fin", 41))], [2, 1]),
}


@pytest.mark.parametrize(("acts", "requests"), SCENARIOS.values(), ids=SCENARIOS)
async def test_the_whole_answer_arrives(chain, acts, requests):
    rig = await chain(*acts)
    result = await rig.ask()
    assert (result.body, result.aborted) == (stream_of("chat", BACKUP if requests[1] else PRIMARY), False)
    assert rig.requests == requests
    rig.provider.script = lambda _: Act(PRIMARY)
    if acts[0].status == 429:  # its credential rests for 10 s
        assert (await rig.ask()).body == stream_of("chat", BACKUP)
        rig.proxy.services.health.clock = lambda: asyncio.get_running_loop().time() + 10
    assert (await rig.ask()).body == stream_of("chat", PRIMARY)


async def test_retry_after_is_honoured(chain):
    rig = await chain(Act(status=429, headers={"Retry-After": "0.2"}), Act(PRIMARY))
    assert (await rig.ask()).says(PRIMARY)
    first, second = rig.provider.received
    assert second.time - first.time >= 0.195


async def test_a_stream_without_done_is_complete_and_keeps_its_usage(chain):
    rig = await chain(Act(pieces=PIECES[:-1]))
    result = await rig.ask()
    assert (result.says(PRIMARY), result.heard.events[-1]["usage"]["completion_tokens"], rig.requests) == (
        True,
        60,
        [1, 0],
    )


async def test_a_content_filter_is_final_and_keeps_its_reason(chain):
    rig = await chain(refusal("content_policy_violation"))
    result = await rig.ask()
    assert (result.status, result.json["error"]["code"], rig.requests) == (
        400,
        "content_policy_violation",
        [1, 0],
    )


async def test_a_flapping_primary_is_left_alone_and_then_returned_to(chain, monkeypatch):
    monkeypatch.setattr(breaker, "LONGEST_COOLDOWN", breaker.LONGEST_COOLDOWN / 10)
    rig = await chain(Act(), breaker={"cooldown": "200ms"})
    answered_by, down = [], True
    rig.provider.script = lambda _: Act(status=503) if down else Act(PRIMARY)
    for _ in range(15):
        answered_by.append((await rig.ask()).headers["Unbroken-Upstream"])
        await asyncio.sleep(0.1)
    assert (set(answered_by), rig.requests[0] < 15) == ({"backup"}, True)
    assert await rig.metric("unbroken_breaker_state") == 2

    down, deadline = False, time.monotonic() + 30
    while (await rig.ask()).headers["Unbroken-Upstream"] == "backup":
        assert time.monotonic() < deadline
        await asyncio.sleep(0.1)
    assert await rig.metric("unbroken_breaker_state") == 0


async def test_the_fallback_is_named_and_gets_the_credit(chain):
    rig = await chain(Act(status=503))
    result = await rig.ask()
    record = await rig.record()
    assert {event.get("model") for event in result.heard.events} == {"backup", None}
    assert (result.headers["Unbroken-Upstream"], record.upstream, record.usage.output_tokens) == (
        "backup",
        "backup",
        60,
    )
    assert await rig.metric("unbroken_attempts_total", result="answered") == 1
    assert await rig.metric("unbroken_attempts_total", result="answered", upstream="backup") == 1
