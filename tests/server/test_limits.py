"""Each limit just below and far above. The defaults run in a real process whose memory is capped."""

import asyncio
import gzip
import json
import sys
import threading

import aiohttp
import pytest

from tests.support.programs import serve
from tests.support.rig import ANSWER, collect, until
from unbroken.faults.provider import Act, Fault, Provider
from unbroken.faults.scripts import APIS, Piece, Reply
from unbroken.recovery.codings import zstd
from unbroken.server import intake

MIB = 1 << 20
MEMORY_CAP = 1200 * MIB
PATH = APIS["anthropic"].path


def request_of(size):
    head = b'{"stream":true,"messages":[],"system":"'
    return head + b"x" * (size - len(head) - 2) + b'"}'


def nested(depth):
    return b'{"stream":true,"metadata":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


async def endless(chunk, times):
    for _ in range(times):
        yield chunk


class Capped:
    def __init__(self, url, session, provider):
        self.url, self.session, self.provider = url, session, provider

    async def post(self, data, **headers):
        body = endless(data, 1) if isinstance(data, bytes) else data
        async with self.session.post(self.url + PATH, data=body, headers=headers) as response:
            return await collect("anthropic", response)


@pytest.fixture
async def capped(aiohttp_raw_server):
    if sys.platform != "linux":
        pytest.skip("needs Linux to cap another process's memory")
    import resource

    provider = Provider(lambda _: Act(ANSWER), keep=False)
    upstream = await aiohttp_raw_server(provider.handle, auto_decompress=False)
    with serve("--upstream", upstream.make_url(""), "--hold", "all") as (child, url):
        resource.prlimit(child.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            capped = Capped(url, session, provider)
            yield capped
            provider.script = lambda _: Act(ANSWER)
            assert (await capped.post(request_of(100))).says(ANSWER)


def refused(result, status, limit):
    return (result.status, result.json["type"]) == (status, "error") and f"limits.{limit}" in result.json[
        "error"
    ]["message"]


async def test_request_size(capped):
    assert (await capped.post(request_of(64 * MIB))).says(ANSWER)
    assert refused(await capped.post(request_of(64 * MIB + 1)), 413, "request_size")
    assert refused(await capped.post(endless(b"x" * MIB, 4096)), 413, "request_size")


@pytest.mark.parametrize(("coding", "compress"), [("gzip", gzip.compress), ("zstd", zstd.compress)])
async def test_request_size_after_decompression(capped, coding, compress):
    below = compress(request_of(64 * MIB), 1)
    assert (await capped.post(below, **{"Content-Encoding": coding})).says(ANSWER)
    assert refused(await capped.post(below * 64, **{"Content-Encoding": coding}), 413, "request_size")


async def test_json_depth(capped):
    assert (await capped.post(nested(800))).says(ANSWER)
    assert refused(await capped.post(nested(10_000_000)), 400, "json_depth")


async def test_a_json_depth_that_is_set_applies_exactly(start):
    rig = await start(Act(), top={"limits": {"json_depth": 20}})
    assert (await rig.send("POST", PATH, data=nested(20))).status == 200
    assert refused(await rig.send("POST", PATH, data=nested(21)), 400, "json_depth")


async def test_event_size(capped):
    below = Reply(text="x" * (32 * MIB - 200))
    capped.provider.script = lambda _: Act(below)
    assert (await capped.post(request_of(100))).says(below)
    capped.provider.script = lambda _: Act(pieces=[Piece("text", b"data: " + b"x" * MIB)] * 4096)
    assert refused(await capped.post(request_of(100)), 502, "event_size")


def long_stream(mebibytes):
    pieces = APIS["anthropic"].pieces(Reply(text="x" * (MIB // 4 - 200)))
    return pieces[:2] + [pieces[2]] * 4 * mebibytes + pieces[3:]


async def drain_counting(capped):
    async with capped.session.post(capped.url + PATH, data=request_of(100)) as response:
        size, tail = 0, b""
        async for data in response.content.iter_any():
            size, tail = size + len(data), (tail + data)[-40:]
        return size, b"message_stop" in tail


async def test_held_bytes_of_one_stream(capped):
    acts = [Act(ANSWER), Act(pieces=long_stream(63), fault=Fault("fin", 250))]
    capped.provider.script = lambda _: acts.pop()
    assert (await capped.post(request_of(100))).says(ANSWER)
    capped.provider.script = lambda _: Act(pieces=long_stream(1500))
    size, complete = await drain_counting(capped)
    assert (size > MEMORY_CAP, complete) == (True, True)


async def test_held_bytes_overall(capped):
    capped.provider.script = lambda _: Act(pieces=long_stream(50), pace=0.001)
    results = await asyncio.gather(*(drain_counting(capped) for _ in range(30)))
    assert all(complete for _, complete in results)


async def test_request_bodies_overall(capped):
    capped.provider.script = lambda _: Act(ANSWER, Fault("stall", "headers"))
    body, waiting = request_of(32 * MIB), []
    for _ in range(48):
        waiting.append(asyncio.create_task(capped.post(body)))
        await asyncio.wait(waiting[-1:], timeout=0.3)
    await until(lambda: sum(task.done() for task in waiting) >= 32, 60)
    assert all(refused(task.result(), 503, "requests_size") for task in waiting if task.done())
    for task in waiting:
        task.cancel()
    await asyncio.sleep(1)


async def test_the_overall_limits_apply_exactly(start):
    rig = await start(
        Act(ANSWER, Fault("stall", "text")),
        hold="all",
        top={"limits": {"requests_size": 3000, "holds_size": 4000}},
    )
    first = [asyncio.create_task(rig.send("POST", PATH, data=request_of(1000))) for _ in range(2)]
    await until(lambda: rig.proxy.services.held.used > 3000)
    assert refused(await rig.send("POST", PATH, data=request_of(1001)), 503, "requests_size")
    async with rig.session.post(rig.url + PATH, data=request_of(1000)) as response:
        await response.content.readuntil(b"text_delta")
    assert ((await rig.record(2)).hold_lifted, [task.done() for task in first]) == (
        "holds_size",
        [False, False],
    )
    for task in first:
        task.cancel()


async def test_concurrent_requests(start):
    rig = await start(Act(ANSWER, Fault("stall", "thinking")), top={"limits": {"concurrent_requests": 3}})
    running = [await rig.open("anthropic") for _ in range(3)]
    assert [response.status for response in running] == [200] * 3
    for result in await asyncio.gather(*(rig.ask("anthropic") for _ in range(100))):
        assert (refused(result, 503, "concurrent_requests"), result.headers["Retry-After"]) == (True, "1")
    running.pop().close()
    await rig.record(101)
    async with rig.open("anthropic") as response:
        assert response.status == 200


async def test_clients_that_stall_are_dropped(start):
    rig = await start(Act(pieces=long_stream(100)), top={"limits": {"client_timeout": "500ms"}})
    head = b"POST /test/v1/messages HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n\r\n"
    connections = [await asyncio.open_connection("127.0.0.1", rig.proxy.config.listen.port) for _ in range(3)]
    for (_, writer), sent in zip(connections, (head[:30], head + b"{", head + request_of(100)), strict=True):
        writer.write(sent)
    (no_headers, _), (no_body, _), _ = connections
    assert await no_headers.read() == b""
    assert b"408" in await no_body.readline()
    await asyncio.wait_for(rig.provider.received[0].ended.wait(), 10)
    assert [(await rig.record(n)).rejection for n in (1, 2)] == ["client_timeout"] * 2
    for _, writer in connections:
        writer.close()


async def test_a_client_that_is_slow_but_moving_is_kept(start):
    rig = await start(Act(pieces=long_stream(12)), top={"limits": {"client_timeout": "1s"}})
    async with rig.session.post(rig.url + PATH, data=endless(request_of(100), 1)) as response:
        for _ in range(4):
            await asyncio.sleep(0.4)
            await response.content.readexactly(2 * MIB)
        assert (await response.content.read()).endswith(b'"message_stop"}\n\n')


async def test_a_large_request_is_read_off_the_event_loop(start, monkeypatch):
    """The parse is made to wait for another stream, which can finish only if the loop is free."""
    parsing, other_finished, measure = threading.Event(), threading.Event(), intake.nested_deeper_than

    def wait_then_measure(limit, body):
        if len(body) > MIB:
            parsing.set()
            assert other_finished.wait(20)
        return measure(limit, body)

    monkeypatch.setattr(intake, "nested_deeper_than", wait_then_measure)
    rig = await start(Act(ANSWER), top={"limits": {"json_depth": 100}})
    large = asyncio.create_task(
        rig.send(
            "POST",
            APIS["chat"].path,
            data=endless(json.dumps(APIS["chat"].request | {"user": "x" * 2 * MIB}).encode(), 1),
        )
    )
    await until(parsing.is_set)
    assert (await rig.ask()).says(ANSWER)
    other_finished.set()
    assert (await large).says(ANSWER)
