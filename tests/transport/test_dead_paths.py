"""Packets are really dropped, so this file runs its scenes in a network namespace, side by side."""

import asyncio
import json
import socket
import ssl
import subprocess
import sys
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import aiohttp
import pytest
import trustme
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from compat import sandbox
from tests.support import network
from tests.support.programs import ROOT, lacking
from tests.support.rig import ANSWER, CALL, Rig, again, until
from unbroken.config import Address, Upstream, parse
from unbroken.faults.provider import Act, Fault, Provider
from unbroken.faults.serving import serving
from unbroken.recovery.policy import Timeouts
from unbroken.server.running import running
from unbroken.transport.client import Client
from unbroken.transport.dial import Dial
from unbroken.transport.loop import run_loop
from unbroken.upstreams.outbound import Outbound, UpstreamError

PAST_THE_LIMIT = 32
SMALL, LARGE = b"x", b"x" * 4000


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    try:
        sandbox.check()
    except sandbox.SandboxError as error:
        lacking(f"a network namespace ({error})")
    folder = tmp_path_factory.mktemp("paths")
    (folder / "hosts").touch()
    command = [sys.executable, "-m", "tests.transport.test_dead_paths", folder]
    command = sandbox.offline(network.with_hosts(folder / "hosts", command))
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


EXPECTED = {
    "a path dies in a call, with every timer off": "reset in tool",
    "a path dies in the pool, with every timer off": "reset in waiting",
    "packets vanish for a while in delivered text": "whole",
    "packets vanish, and then a re-issue becomes possible": "reset",
    "a request that cannot be re-issued is unacknowledged for a while": "whole",
    "a busy server leaves a large request unread": "whole",
    "a busy server dies with a large request unread": "reset",
    "large packets vanish on IPv6": ["reset on IPv6", "whole on IPv4", "whole on IPv4", "whole on IPv4"],
    "TLS gets no answer on IPv6": ["connect on IPv6", "whole on IPv4"],
    "a second attempt starts beside a silent one": "IPv4",
    "one address resets": ["another address", "another address"],
    "IPv4 resets once, and IPv6 is known to be silent": "IPv4",
    "a name does not resolve": "NameNotResolved",
    "a port is closed": "ClientConnectorError",
}


@pytest.mark.xdist_group("dead_paths")
@pytest.mark.parametrize("scene", EXPECTED)
def test_what_comes_of_it_when(scene, seen):
    assert seen[scene] == EXPECTED[scene]


async def through_the_proxy(pooled):
    provider = Provider.playing(
        Act(ANSWER) if pooled else Act(CALL, Fault("stall", "tool")), Act(again(CALL))
    )
    requests = []

    async def handle(request):
        requests.append(request)
        if len(requests) == 2 and pooled:
            return await asyncio.Future()  # it came by the dead path
        return await provider.handle(request)

    async with serving(handle, Address(network.REMOTE, 0)) as url, aiohttp.ClientSession() as session:
        route = {
            "upstreams": [url],
            "timeouts": dict.fromkeys(("idle", "silence", "progress", "hedge"), "off"),
        }
        settings = {"listen": 0, "journal": False, "routes": {"test": route}}
        async with running(parse(json.dumps(settings).encode())) as server:
            rig = Rig(server, [provider], session)
            if pooled:
                await rig.ask()
                network.kill_path(requests[0])
            asking = asyncio.create_task(rig.ask())
            if not pooled:
                await until(
                    lambda: any(t.record.stages[-1][1] == "holding" for t in rig.proxy.turns.values())
                )
                network.kill_path(requests[0])
            assert (await asking).says(CALL)
            cut = (await rig.record(1 + pooled)).attempts[0]
            return f"{cut.cause} in {cut.phase}"


class Caller:
    """The proxy's HTTP client, with no turn above it."""

    def __init__(self, url, **upstream):
        self.client = Client()
        self._upstream = Upstream(URL(url), **upstream)

    async def send(self, dial, body=SMALL, path="/", hear=lambda data: None):
        outbound = Outbound(self._upstream, "POST", self._upstream.url.with_path(path), CIMultiDict(), body)
        try:
            async with self.client.send(outbound, dial, fresh=False) as answer:
                return await answer.pump(hear) or "whole"
        except UpstreamError as error:
            self.failure = error.failure
            return error.failure.cause

    async def tell_where(self, dial, body=SMALL):
        return f"{await self.send(dial, body)} on {version(dial)}"


def version(dial):
    return "IPv6" if ":" in dial.visit.address else "IPv4"


@asynccontextmanager
async def calling(url, **upstream):
    caller = Caller(url, **upstream)
    try:
        yield caller
    finally:
        await caller.client.close()


@asynccontextmanager
async def remote(handle):
    async with serving(handle, Address(network.REMOTE, 0)) as url, calling(url) as caller:
        yield caller


async def vanishing_in_text(expendable_again):
    async def handle(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"text")
        network.kill_path(request)
        await asyncio.sleep(PAST_THE_LIMIT + 10 * expendable_again)
        network.restore_path(request)
        await response.write_eof(b"the rest")
        return response

    async with remote(handle) as caller:
        dial = Dial(expendable=True)
        if expendable_again:
            asyncio.get_running_loop().call_later(15, dial.expendable, True)
        return await caller.send(dial, hear=lambda data: dial.expendable(False))


async def unacknowledged():
    requests = []

    async def handle(request):
        requests.append(request)
        if len(requests) == 2:
            await asyncio.sleep(PAST_THE_LIMIT)
            network.restore_path(request)
        return web.Response(text="ok")

    async with remote(handle) as caller:
        await caller.send(Dial())
        network.kill_path(requests[0])
        return await caller.send(Dial(expendable=False))


async def unread(dies):
    loop, size = asyncio.get_running_loop(), 400_000

    class Busy(asyncio.Protocol):
        got = 0

        def connection_made(self, transport):
            self.transport = transport

        def data_received(self, data):
            if not self.got:
                self.transport.pause_reading()
                if dies:
                    loop.call_later(1, network.kill_path, self)
                loop.call_later(PAST_THE_LIMIT + 20 * dies, self.transport.resume_reading)
            self.got += len(data)
            if self.got > size:
                self.transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")

    listener = socket.create_server((network.REMOTE, 0))
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 15)
    url = f"http://{network.REMOTE}:{listener.getsockname()[1]}"
    server = await loop.create_server(Busy, sock=listener)
    async with calling(url) as caller:
        outcome = await caller.send(Dial(expendable=True), b"x" * size)
    server.close()
    return outcome


async def answer_unless_told(request):
    await request.read()
    if request.path == "/reset":
        request.transport.abort()
    elif request.path == "/silent":
        await asyncio.Future()
    return web.Response(text="ok")


@asynccontextmanager
async def host(folder, number, lossy_ipv6=False, tls=False):
    """A name with two addresses of each IP version. The system prefers IPv6."""
    name, port, upstream, context = f"host{number}.test", 8000 + number, {}, None
    addresses = [f"2001:db8::{number}{last}" for last in "12"] + [f"192.0.2.{number}{last}" for last in "12"]
    network.add_name(name, addresses, folder / "hosts")
    if tls:
        authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert(name).configure_cert(context)
        authority.cert_pem.write_to_path(folder / "ca.pem")
        upstream = {"ca_file": str(folder / "ca.pem"), "timeouts": Timeouts(connect=8)}
    async with AsyncExitStack() as stack:
        for address in addresses:
            ipv6 = ":" in address
            listener = socket.create_server(
                (address, port), family=socket.AF_INET6 if ipv6 else socket.AF_INET
            )
            if ipv6 and lossy_ipv6:
                network.lose_packets_above(200 if tls else 1000, listener)
            handler = web.Server(answer_unless_told, handler_cancellation=True)
            server = await asyncio.get_running_loop().create_server(handler, sock=listener, ssl=context)
            stack.callback(server.close)
        url = f"{'https' if tls else 'http'}://{name}:{port}"
        yield await stack.enter_async_context(calling(url, **upstream))


async def large_packets_vanish(folder):
    """The retry, and two later turns. The pool has a connection to the bad address from the start."""
    async with host(folder, 1, lossy_ipv6=True) as caller:
        first = Dial()
        failing = asyncio.create_task(caller.tell_where(first, LARGE))
        await asyncio.sleep(PAST_THE_LIMIT - 12)  # aiohttp has forgotten the name, and starts at the top
        await caller.send(pooled := Dial())
        assert pooled.visit.address == first.visit.address
        outcomes = [await failing, await caller.tell_where(Dial(earlier=[first]), LARGE)]
        outcomes.append(await caller.tell_where(Dial(), LARGE))
        caller.client.distrust_pool()
        return [*outcomes, await caller.tell_where(Dial(), LARGE)]


async def no_handshake(folder):
    async with host(folder, 2, lossy_ipv6=True, tls=True) as caller:
        first = Dial()
        return [await caller.tell_where(first), await caller.tell_where(Dial(earlier=[first]))]


async def beside_a_silent_one(caller):
    first = Dial()
    silent = asyncio.create_task(caller.send(first, path="/silent"))
    await until(lambda: first.transport)
    await caller.send(second := Dial(earlier=[first]))
    silent.cancel()
    return version(second)


async def second_attempt(folder):
    async with host(folder, 3) as caller:
        return await beside_a_silent_one(caller)


async def resets(folder):
    async with host(folder, 4) as caller:
        dials = []
        for _ in range(3):
            dials.append(Dial(earlier=dials))
            await caller.send(dials[-1], path="/reset")
            await asyncio.sleep(10.5)  # or aiohttp's own rotation would move on
        seen = [dial.visit.address for dial in dials]
        return ["the same" if seen[n] in seen[:n] else "another address" for n in (1, 2)]


async def reset_beside_silence(folder):
    async with host(folder, 5) as caller:
        await beside_a_silent_one(caller)
        await caller.send(first := Dial(), path="/reset")
        await caller.send(retry := Dial(earlier=[first]))
        return version(retry)


@pytest.mark.parametrize(("chosen", "limits"), [((), [1, 1, 1, 3]), (("connect",), [1] * 4)])
async def test_a_slow_handshake_gets_longer_unless_the_user_has_set_the_limit(chosen, limits):
    timeouts, dials = Timeouts(connect=1, chosen=frozenset(chosen)), []
    with socket.create_server(("127.0.0.1", 0)) as mute:
        async with calling(f"https://127.0.0.1:{mute.getsockname()[1]}", timeouts=timeouts) as caller:
            for _ in limits:
                dials.append(Dial(earlier=dials))
                assert await caller.send(dials[-1]) == "connect"
    assert [dial.limit(timeouts) for dial in dials] == pytest.approx(limits)


def test_a_lost_network_keeps_the_short_limit():
    assert {Dial(earlier=[Dial()] * silent).limit(Timeouts()) for silent in range(5)} == {10}


async def failure_to_connect(url):
    async with calling(url) as caller:
        assert await caller.send(Dial()) == "connect"
        return caller.failure.code


async def play(folder):
    scenes = [
        through_the_proxy(pooled=False),
        through_the_proxy(pooled=True),
        vanishing_in_text(expendable_again=False),
        vanishing_in_text(expendable_again=True),
        unacknowledged(),
        unread(dies=False),
        unread(dies=True),
        large_packets_vanish(folder),
        no_handshake(folder),
        second_attempt(folder),
        resets(folder),
        reset_beside_silence(folder),
        failure_to_connect("http://mistyped.test"),
        failure_to_connect(f"http://{network.REMOTE}:1"),
    ]
    outcomes = await asyncio.gather(
        *(asyncio.wait_for(scene, 60) for scene in scenes), return_exceptions=True
    )
    return dict(zip(EXPECTED, outcomes, strict=True))


if __name__ == "__main__":
    network.add_remote_address()
    print(json.dumps(run_loop(play(Path(sys.argv[1]))), default=repr))
