"""The contract of `Store`, against SQLite and a real Redis."""

import asyncio
import os
import time

import msgspec
import pytest
from msgspec.structs import replace

from tests.support.journal import eventually
from unbroken.config import JournalSettings
from unbroken.config.journal import store_place
from unbroken.journal import open_store
from unbroken.journal.store import PIECE, Batch, Query, Response, State
from unbroken.recovery.failures import Cause, Phase
from unbroken.telemetry.record import AttemptRecord, Outcome, Record

RUNNING = Response("ub_1", "body-1", status=200, headers=(("Content-Type", "text/event-stream"),))
DONE = replace(RUNNING, state=State.SUCCEEDED)
RIVAL = Response("ub_2", "body-2")


@pytest.fixture
async def connect(place):
    """Each call gives another writer of the same store."""
    stores = []

    def connect(**settings):
        stores.append(open_store(JournalSettings(store_place(place), **settings)))
        return stores[-1]

    connect.die = lambda store: stores.remove(store) or store.close()
    yield connect
    for store in stores:
        await store.close()


def turn(name, outcome=Outcome.OK, **fields):
    return Record(name, fields.pop("time", time.time()), "POST", outcome=outcome, **fields)


def batch(*records, **fields):
    return Batch(msgspec.json.encode(records), **fields)


async def ids(store, **query):
    return [record.id for _, record in await store.records(Query(**query))]


async def tidy(store):
    while await store.tidy():
        pass


async def test_a_record_comes_back_as_it_was_written(connect):
    cut = AttemptRecord(
        "a", 0.0, age=60.001, cause=Cause.RESET, phase=Phase.THINKING, transient=True, retried=True
    )
    record = turn("ub_1", model="mödel \"'; --\u2028", attempts=[cut, AttemptRecord("b", 61.5)])
    await connect().write(batch(record))
    assert await connect().record("ub_1") == record
    assert await connect().record("ub_2") is None


async def test_a_changed_record_moves_to_the_end(connect):
    store = connect()
    await store.write(batch(turn("slow", None), turn("quick")))
    position = (await store.records(Query()))[-1].position
    await store.write(batch(turn("slow"), turn("last")))
    assert await ids(store) == ["quick", "slow", "last"]
    assert await ids(store, limit=2) == ["slow", "last"]
    assert await ids(store, after=position, limit=1) == ["slow"]


async def test_every_filter_selects(connect):
    store, cut = connect(), AttemptRecord("first", 0, cause=Cause.FIRST_OUTPUT)
    await store.write(
        batch(
            turn(
                "a",
                Outcome.FAILED,
                time=100.0,
                route="r",
                model="m",
                attempts=[cut, AttemptRecord("second", 1)],
            ),
            turn("b", None, time=200.0, route="r", attempts=[AttemptRecord("second-too", 0)]),
            *(turn(f"filler{n}", time=300.0) for n in range(600)),
        )
    )
    assert await ids(store, outcomes=frozenset({"failed", "running"})) == ["a", "b"]
    assert await ids(store, since=200, until=300) == ["b"]
    assert await ids(store, route="r", model="m") == ["a"]
    assert await ids(store, upstream="second") == ["a"]
    assert await ids(store, cause="first_output") == ["a"]
    assert await ids(store, cause="fin") == []


async def test_only_a_dead_writers_unfinished_requests_are_interrupted(connect):
    dying, living = connect(), connect()
    await dying.write(batch(turn("finished"), turn("cut off", None)))
    await living.write(batch(turn("running", None)))
    assert await ids(living, outcomes=frozenset({"interrupted"})) == []
    await connect.die(dying)
    outcomes = [record.outcome for _, record in await connect().records(Query())]
    assert outcomes == ["ok", "interrupted", None]
    assert await ids(living, outcomes=frozenset({"interrupted"})) == ["cut off"]


async def test_aliases_and_captures_reach_other_writers(connect):
    await connect().write(batch(aliases={"resp_1": ("resp_2", "via")}, captures={"ub_1": b"\0\xff"}))
    other = connect()
    assert (await other.alias("resp_1"), await other.capture("ub_1")) == (("resp_2", "via"), b"\0\xff")
    assert (await other.alias("resp_\ud800"), await other.capture("ub_2")) == (None, None)


async def test_one_of_many_claims_wins(connect):
    claims = (connect().claim("key", Response(f"ub_{n}", "body"), 60) for n in range(8))
    assert len({holder.id for holder in await asyncio.gather(*claims)}) == 1


async def test_a_response_is_read_from_any_offset_while_it_grows(connect):
    writer, reader, body = connect(), connect(), os.urandom(PIECE + 100)
    await writer.claim("key", RUNNING, 60)
    assert await writer.save("key", RUNNING, 0, body[:200], 60) == 200
    assert await reader.read("ub_1", 150) == (replace(RUNNING, size=200), body[150:200])
    assert await writer.save("key", DONE, 200, body[200:], 60) == len(body)
    done = replace(DONE, size=len(body))
    assert await reader.read("ub_1", 0) == (done, body[:PIECE])
    assert await reader.read("ub_1", PIECE) == (done, body[PIECE:])
    assert await reader.read("ub_1", len(body) + 5) == (done, b"")
    await connect.die(writer)
    assert await reader.claim("key", RIVAL, 60) == done


async def test_a_save_can_be_repeated_but_leaves_no_gap(connect):
    store = connect()
    assert await store.save("key", DONE, 3, b"def", 60) == 0
    assert await store.holder("key") is None
    assert await store.save("key", RUNNING, 0, b"abc", 60) == 3
    assert await store.save("key", DONE, 0, b"abcdef", 60) == 6
    assert await store.save("key", RUNNING, 0, b"abc", 60) == 6
    assert await store.read("ub_1", 0) == (replace(DONE, size=6), b"abcdef")
    assert (await store.holder("key")).id == "ub_1"


@pytest.mark.parametrize("state", [State.BROKEN, State.REFUSED, State.INTERRUPTED])
async def test_a_response_that_did_not_succeed_frees_its_key(connect, state):
    first, second = connect(), connect()
    await first.claim("key", RUNNING, 60)
    if state is State.INTERRUPTED:
        await connect.die(first)
    else:
        await first.save("key", replace(RUNNING, state=state), 0, b"error", 60)
    assert await second.claim("key", RIVAL, 60) == RIVAL
    assert (await second.read("ub_1", 0))[0].state is state


async def test_a_late_save_does_not_take_a_key_from_its_holder(connect):
    await connect().claim("key", RIVAL, 60)
    await connect().save("key", DONE, 0, b"made during an outage", 60)
    assert await connect().holder("key") == RIVAL


async def test_a_save_takes_a_key_that_has_come_free(connect):
    store = connect()
    await store.claim("key", RIVAL, 60)
    await store.save("key", RUNNING, 0, b"made during ", 60)
    await store.save("key", replace(RIVAL, state=State.BROKEN), 0, b"", 60)
    await store.save("key", DONE, 12, b"an outage", 60)
    assert await store.holder("key") == replace(DONE, size=21)


async def test_what_is_too_old_goes_and_aliases_stay(connect):
    store = connect(age=0.05)
    await store.write(batch(turn("old"), aliases={"a": ("b", "")}, captures={"old": b"bytes"}))
    await store.save("key", DONE, 0, b"body", 0.05)

    async def all_gone():
        await tidy(store)
        return not (await ids(store) or await store.capture("old") or await store.read("ub_1", 0))

    await eventually(all_gone)
    assert (await store.claim("key", RIVAL, 60), await store.alias("a")) == (RIVAL, ("b", ""))


async def test_the_oldest_goes_when_the_size_is_reached(connect):
    store = connect(size=1_000_000)
    await store.write(batch(aliases={"a": ("b", "")}))
    for n in range(30):
        turns = [turn(f"{n}-{i}", model="m" * 128) for i in range(100)]
        await store.write(batch(*turns, captures={str(n): bytes(50_000)}))
        await store.save(f"key{n}", replace(DONE, id=f"ub_{n}"), 0, bytes(50_000), 60)
    await tidy(store)
    turns = await ids(store, limit=3000)
    blobs = [await store.capture(str(n)) or await store.holder(f"key{n}") for n in range(30)]
    assert (turns[-1], "0-0" in turns, blobs[0], bool(blobs[-1])) == ("29-99", False, None, True)
    assert 200 * len(turns) + 50_000 * sum(map(bool, blobs)) < 1_000_000
    assert await store.alias("a") == ("b", "")


async def test_a_file_shrinks_to_its_size(tmp_path):
    path = tmp_path / "journal.db"
    store = open_store(JournalSettings(path, size=1_000_000))
    await store.write(batch(*(turn(f"ub_{n}", model="m" * 128) for n in range(10_000))))
    await tidy(store)
    await store.close()
    assert 500_000 < path.stat().st_size <= 1_000_000
