"""Replaces every replica in turn under keep-alive load, and counts the requests that are lost.

make rolling-restart
"""

import asyncio
import json
import random
import sys
import tempfile
from collections import Counter
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from signal import SIGTERM

import aiohttp
import httpx
from yarl import URL

from tests.deploy.instance import instance
from tests.support.rig import ANSWER, stream_of
from unbroken.faults.provider import Act, Provider
from unbroken.faults.scripts import APIS
from unbroken.faults.serving import serving

API = APIS["anthropic"]
WHOLE = stream_of("anthropic", ANSWER)


@dataclass
class Load:
    replicas: int = 2
    restarts: int = 10
    clients: int = 100
    drain_accept: float = 5.0
    """The other times are fractions and multiples of it."""


class Service:
    """Balances connections as a Kubernetes Service does: one that is open stays with its replica."""

    def __init__(self):
        self.ports = []
        self.connections = 0

    async def relay(self, reader, writer):
        self.connections += 1
        with suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", random.choice(self.ports))
            await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))
        writer.close()


async def copy(reader, writer):
    with suppress(OSError):
        while (data := await reader.read(1 << 16)) and not writer.is_closing():
            writer.write(data)
    writer.close()


async def with_httpx(url, requests):
    async with httpx.AsyncClient(timeout=60, trust_env=False, verify=False) as client:
        async for request in requests:
            try:
                response = await client.post(url, json=request)
                yield "whole" if response.content == WHOLE else f"status {response.status_code}"
            except httpx.HTTPError as error:
                yield type(error).__name__


async def with_aiohttp(url, requests):
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=60)) as client:
        async for request in requests:
            try:
                async with client.post(url, json=request) as response:
                    yield "whole" if await response.read() == WHOLE else f"status {response.status}"
            except (aiohttp.ClientError, TimeoutError) as error:
                yield type(error).__name__


async def roll(load, folder):
    """Returns how the requests ended, and how many connections carried them. No client retries."""
    service, endings, rolled = Service(), Counter(), asyncio.Event()
    events = len(API.pieces(ANSWER))
    provider = Provider(lambda received: Act(ANSWER, pace=received.json["seconds"] / events), keep=False)

    async def requests():
        while not rolled.is_set():
            long = random.random() < 0.1
            yield API.request | {"seconds": random.uniform(0, 2 * load.drain_accept) if long else 0}
            await asyncio.sleep(random.uniform(0, load.drain_accept / 2) if random.random() < 0.3 else 0)

    async def keep_asking(client, url):
        async for ending in client(url, requests()):
            endings[ending] += 1

    async with AsyncExitStack() as stack:
        upstream = await stack.enter_async_context(serving(provider.handle))
        flags = (
            "--upstream",
            upstream,
            "--drain-accept",
            load.drain_accept,
            "--journal",
            folder / "journal.db",
        )

        async def start(number):
            replica = await stack.enter_async_context(instance(flags, {}, folder / f"{number}.log", None))
            service.ports.append(URL(replica.url).port)
            return replica

        replicas = [await start(number) for number in range(load.replicas)]
        front = await stack.enter_async_context(await asyncio.start_server(service.relay, "127.0.0.1", 0))
        url = f"http://127.0.0.1:{front.sockets[0].getsockname()[1]}{API.path}"
        clients = [(with_httpx, with_aiohttp)[number % 2] for number in range(load.clients)]
        asking = asyncio.gather(*(keep_asking(client, url) for client in clients))
        for number in range(load.replicas, load.replicas + load.restarts):
            replicas.append(await start(number))
            leaving = replicas.pop(0)
            leaving.process.send_signal(SIGTERM)
            await asyncio.sleep(load.drain_accept / 5)  # until the news reaches the balancer
            service.ports.remove(URL(leaving.url).port)
            if code := await leaving.exit_code():
                endings[f"exit code {code}"] += 1
        rolled.set()
        await asking
    return endings, service.connections


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        endings, connections = asyncio.run(roll(Load(), Path(temporary)))
    print(json.dumps({**vars(Load()), "connections": connections, "requests": endings}, indent=2))
    sys.exit(set(endings) != {"whole"})
