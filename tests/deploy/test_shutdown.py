"""Signals, sent to a real process."""

import asyncio
from signal import SIGINT, SIGTERM

import aiohttp
import pytest

from tests.deploy.instance import ask
from tests.support.rig import ANSWER, MAIN_APIS, collect
from unbroken.config import load
from unbroken.faults.scripts import APIS


def test_the_drain_lasts_ten_minutes_and_accepts_for_five_seconds():
    config = load(None)
    assert (config.drain, config.drain_accept) == (600, 5)


@pytest.mark.parametrize("signal", [SIGTERM, SIGINT], ids=["SIGTERM", "SIGINT"])
async def test_running_streams_finish_and_recover_while_draining(launch, pausing, signal):
    proxy = await launch("--upstream", pausing.url, "--drain-accept", "0")
    streams = [pausing.begin(proxy.ask, then=then) for then in ("finish", "cut")]
    await pausing.has_paused(2)
    assert await proxy.probe("/readyz") == 200

    proxy.process.send_signal(signal)
    await proxy.stops_listening()
    assert (await proxy.probe("/readyz"), await proxy.probe("/healthz")) == (503, 200)
    assert await proxy.metric("unbroken_active_streams") == 2

    pausing.resume()
    whole, recovered = await asyncio.gather(*streams)
    assert (whole.says(ANSWER), whole.heard.fragments) == (True, [])
    assert (recovered.says(ANSWER), recovered.heard.fragments) == (True, ["Let me think"])
    assert await proxy.exit_code() == 0


async def test_new_requests_are_served_while_endpoints_update(launch, pausing):
    proxy = await launch("--upstream", pausing.url, "--drain-accept", "5m")
    proxy.process.send_signal(SIGTERM)
    await proxy.unready()
    assert (await proxy.ask()).says(ANSWER)


@pytest.mark.parametrize(("drain", "status"), [("10m", 200), ("4s", 503)], ids=["in time", "too late"])
async def test_after_that_an_open_connection_brings_one_more_request(launch, pausing, drain, status):
    proxy = await launch("--upstream", pausing.url, "--drain-accept", "100ms", "--drain", drain)
    stream = pausing.begin(proxy.ask)
    await pausing.has_paused(1)
    async with aiohttp.ClientSession() as pooled:
        assert (await ask(pooled, proxy.url)).says(ANSWER)
        proxy.process.send_signal(SIGTERM)
        await proxy.stops_listening()
        await asyncio.sleep(0 if status == 200 else 2)
        last = await ask(pooled, proxy.url)
    assert (last.status, last.headers["Connection"]) == (status, "close")
    assert last.headers.get("Retry-After") == (None if status == 200 else "1")
    pausing.resume()
    assert (await stream).says(ANSWER)


async def test_the_turn_that_follows_the_last_stream_on_its_connection_is_served(launch, pausing):
    proxy = await launch("--upstream", pausing.url, "--drain-accept", "2s")
    async with aiohttp.ClientSession() as pooled:
        path = APIS["chat"].path
        async with pooled.post(proxy.url + path, json=APIS["chat"].request | {"user": "finish"}) as stream:
            proxy.process.send_signal(SIGTERM)
            await proxy.stops_listening()
            pausing.resume()
            assert (await collect("chat", stream)).says(ANSWER)
        await asyncio.sleep(0.2)
        assert (await ask(pooled, proxy.url)).says(ANSWER)
    assert await proxy.exit_code() == 0


@pytest.mark.parametrize(
    ("signal", "accept"), [(SIGTERM, "100ms"), (SIGINT, "5m")], ids=["SIGTERM", "SIGINT"]
)
async def test_an_idle_proxy_exits_with_zero_and_ctrl_c_does_not_wait(launch, pausing, signal, accept):
    proxy = await launch("--upstream", pausing.url, "--drain-accept", accept)
    async with aiohttp.ClientSession() as pooled:
        assert (await ask(pooled, proxy.url)).says(ANSWER)  # leaves an idle connection open
        proxy.process.send_signal(signal)
        assert await proxy.exit_code() == 0
    assert {line["level"] for line in proxy.log_lines} == {"info"}


@pytest.mark.parametrize(
    ("drain", "second_signal"), [("200ms", None), ("10m", SIGTERM), ("10m", SIGINT)], ids=str
)
async def test_the_limit_or_a_second_signal_ends_streams_with_their_dialects_error(
    launch, pausing, drain, second_signal
):
    proxy = await launch("--upstream", pausing.url, "--drain", drain, "--drain-accept", "5m")
    streams = [pausing.begin(proxy.ask, api) for api in MAIN_APIS]
    await pausing.has_paused(len(streams))
    await proxy.ask()  # by its end, the proxy has relayed what was sent before it

    proxy.process.send_signal(SIGTERM)
    if second_signal:
        await proxy.unready()
        proxy.process.send_signal(second_signal)
    for result in await asyncio.gather(*streams):
        assert (result.status, result.loud) == (200, True)
        assert "shutting down" in result.heard.error
    assert await proxy.exit_code() == 0
    assert sum(line.get("reason") == "shutdown" for line in proxy.log_lines) == len(streams)
