"""Keys hold when the proxy is paused or busy, and when the store is gone for long."""

import asyncio
import time

import pytest

from benchmarks.keyed import flood
from tests.support.journal import KEYED, Pausing, drop_after, eventually, route_to
from tests.support.rig import ANSWER, until
from tests.support.stores import SERVERS
from unbroken.faults.provider import Act
from unbroken.journal.store import CALLS_AT_ONCE, Response, State, StoreError

one_server = pytest.mark.parametrize("redis", list(SERVERS)[:1], indirect=True)


def keyed(number):
    return {"Idempotency-Key": f"key-{number}"}


async def ask_each(rig, numbers):
    results = await asyncio.gather(*(rig.ask("chat", keyed(number)) for number in numbers))
    return [result.says(ANSWER) for result in results]


async def is_saved(rig):
    return not await rig.metric("unbroken_resumable_bytes")


async def test_a_pause_of_ours_during_a_call_is_no_outage(start, place, monkeypatch):
    rig = await start(Act(ANSWER), top={"journal": place})
    await rig.ask("chat", KEYED)
    await rig.record()
    store = rig.proxy.services.journal.store
    claim = store.claim

    async def claim_across_a_pause(*arguments):
        asyncio.get_running_loop().call_soon(time.sleep, 1.2)
        return await claim(*arguments)

    monkeypatch.setattr(store, "patience", 1.0)
    monkeypatch.setattr(store, "claim", claim_across_a_pause)
    assert (await rig.ask("chat", KEYED)).says(ANSWER)
    monkeypatch.setattr(store, "claim", claim)
    assert (await rig.ask("chat", KEYED)).says(ANSWER)
    assert rig.requests == [1]


async def test_our_own_queue_is_no_outage(start, monkeypatch):
    journal = (await start(Act())).proxy.services.journal
    monkeypatch.setattr(journal.store, "patience", 0.5)
    connections = asyncio.Semaphore(CALLS_AT_ONCE)

    async def question(store):
        async with connections:
            return await asyncio.sleep(0.05, "answer")

    answers = await asyncio.gather(*(journal.ask(question) for _ in range(20 * CALLS_AT_ONCE)))
    assert set(answers) == {"answer"}


async def test_those_who_queue_for_a_silent_store_give_up_with_the_first(start, monkeypatch):
    journal, asked = (await start(Act())).proxy.services.journal, []
    monkeypatch.setattr(journal.store, "patience", 0.1)
    monkeypatch.setattr(journal.store, "tidy", asyncio.Event().wait)

    async def question(store):
        asked.append(store)
        await asyncio.Event().wait()

    await asyncio.sleep(0.1)
    errors = await asyncio.gather(*(journal.ask(question) for _ in range(200)), return_exceptions=True)
    assert {type(error) for error in errors} == {StoreError}
    assert len(asked) <= 2 * CALLS_AT_ONCE


@one_server
async def test_many_keyed_streams_on_two_replicas_are_generated_once(redis, tmp_path):
    tally = await flood(100, 1, redis.url, tmp_path)
    assert (tally.generations, tally.identical) == (100, 100)


@one_server
async def test_over_a_thousand_responses_outlast_an_outage_at_one_call_a_round(start, redis, monkeypatch):
    monkeypatch.setattr("unbroken.idempotency.backlog.RETRY_EVERY", 0.1)
    rig = await start(Act(ANSWER), top={"journal": redis.url})
    redis.stop()
    for first in range(0, 1100, 100):
        await asyncio.gather(*(rig.ask("chat", keyed(n), stream=False) for n in range(first, first + 100)))
    await rig.proxy.idle.wait()

    store, saves = rig.proxy.services.journal.store, []
    save = store.save
    monkeypatch.setattr(store, "save", lambda *arguments: saves.append(time.monotonic()) or save(*arguments))
    await until(lambda: len(saves) >= 4)
    assert saves[3] - saves[0] > 0.2
    assert "Unbroken-Replayed" in (await rig.ask("chat", keyed(0), stream=False)).headers

    redis.start()
    await eventually(lambda: is_saved(rig), 60)
    other = await start(route_to(rig), top={"journal": redis.url})
    for number in (0, 1099):
        assert "Unbroken-Replayed" in (await other.ask("chat", keyed(number), stream=False)).headers
    assert rig.requests == [1100]


async def test_unsaved_responses_leave_room_for_new_ones(start, tmp_path):
    rig = await start(Act(ANSWER), top={"journal": str(tmp_path), "limits": {"holds_size": "100kB"}})
    for number in range(60):
        await ask_each(rig, [number])
    assert await ask_each(rig, [59]) == [True]
    assert rig.requests == [60]
    assert await rig.metric("unbroken_resumable_bytes") < 50_000


async def test_an_unsaved_response_expires(start, tmp_path, monkeypatch):
    monkeypatch.setattr("unbroken.idempotency.backlog.LONGEST_KEPT", 0.1)
    rig = await start(Act(ANSWER), top={"journal": str(tmp_path)})
    await ask_each(rig, [0])
    await eventually(lambda: is_saved(rig))


async def test_a_response_that_the_store_keeps_refusing_holds_up_no_other(start, monkeypatch):
    rig = await start(Act(ANSWER))
    store, refused, saved = rig.proxy.services.journal.store, [], set()
    save = store.save

    async def choosy_save(key, *rest):
        if len(rig.records) < 3 or key == refused[0]:
            refused.append(key)
            raise StoreError("out of memory")
        saved.add(key)
        return await save(key, *rest)

    monkeypatch.setattr(store, "save", choosy_save)
    for number in range(3):
        await ask_each(rig, [number])
    await until(lambda: len(saved) == 2)
    monkeypatch.setattr(store, "save", save)


@one_server
@pytest.mark.parametrize("copied", [False, True])
async def test_a_full_journal_drops_old_responses_and_keeps_a_running_one(start, redis, monkeypatch, copied):
    if not copied:
        monkeypatch.setattr("unbroken.idempotency.copier.COPY_EVERY", 60)
    provider = Pausing()
    rig = await start(provider, top={"journal": {"store": redis.url, "size": "1MB"}})
    store = rig.proxy.services.journal.store
    for n in range(20):
        await store.save(f"old{n}", Response(f"ub_{n}", "", State.SUCCEEDED), 0, bytes(20_000), 80_000)
    await drop_after(rig, 300)
    (running,) = rig.proxy.turns

    async def is_copied():
        return (await store.read(running, 0))[1] or not copied

    await eventually(is_copied)
    await store.save("new", Response("ub_new", "", State.SUCCEEDED), 0, bytes(200_000), 80_000)
    while await store.tidy():
        pass
    kept = [bool(await store.read(request, 0)) for request in ("ub_0", running)]
    provider.go.set()
    assert kept == [False, True]
