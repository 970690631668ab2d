"""What a proxy costs: CPU for each event, time to the first event, and memory."""

import asyncio
from itertools import pairwise

from benchmarks import load

STREAMS, EVENTS, INTERVAL = 200, 200, 1 / 40
TOTAL_RATE = STREAMS / INTERVAL
WINDOW = 4.0


def request_for(contender, api, size=1000):
    return load.request_bytes(api, size, *contender.address(api))


async def whole_streams(contender, source, api="chat", events=EVENTS):
    """Microseconds of CPU for each event, the requests' own cost included, and the peak megabytes."""
    source.script(api, events, INTERVAL)
    cpu, sent = contender.cpu_seconds(), source.sent
    clients = await load.open_streams(contender.port, request_for(contender, api), STREAMS)
    finished, peak = asyncio.gather(*(client.done for client in clients)), 0.0
    async with asyncio.timeout(600):
        while not (await asyncio.wait([finished], timeout=0.5))[0]:
            peak = max(peak, contender.megabytes())
    finished.result()
    await asyncio.sleep(1.2)  # what it writes in batches counts too
    cost = (contender.cpu_seconds() - cpu) / (source.sent - sent) * 1e6
    load.close(clients)
    if any(client.tokens < events for client in clients):
        raise RuntimeError(f"{contender.name} lost events")
    return cost, peak


async def side_by_side(contenders, source):
    """Each one's CPU seconds under the same load at the same time, so that the machine's noise hits all."""
    before = {contender: contender.cpu_seconds() for contender in contenders}
    await asyncio.gather(*(whole_streams(contender, source) for contender in contenders))
    return {contender: contender.cpu_seconds() - before[contender] for contender in contenders}


async def steady_streams(contender, source, streams):
    """The same total rate over more streams: microseconds for each event, and kilobytes for each stream."""
    source.script("chat", 20_000, streams / TOTAL_RATE)
    before = contender.megabytes()
    clients = await load.open_streams(contender.port, request_for(contender, "chat"), streams)
    async with asyncio.timeout(90):
        while not all(client.tokens for client in clients):  # noqa: ASYNC110
            await asyncio.sleep(0.2)
    cpu, tokens = contender.cpu_seconds(), sum(client.tokens for client in clients)
    await asyncio.sleep(WINDOW)
    cost = (contender.cpu_seconds() - cpu) / (sum(client.tokens for client in clients) - tokens) * 1e6
    each = (contender.megabytes() - before) * 1000 / streams
    load.close(clients)
    return cost, each


async def first_event(contender, source, size, api="chat"):
    """Milliseconds."""
    source.script(api, 2, 0)
    return await load.first_event(contender.port, request_for(contender, api, size), seconds=1.5) * 1000


async def longest_pause(contender, source):
    """Milliseconds for which a fast stream stands still while a 60 MB request passes."""
    source.script("chat", 20_000, 0.001)
    large = request_for(contender, "chat", 60 * 10**6)
    [bystander] = await load.open_streams(contender.port, request_for(contender, "chat"), 1)
    await asyncio.sleep(0.2)
    bystander.arrivals = []
    [sender] = await load.open_streams(contender.port, large, 1)
    async with asyncio.timeout(60):
        while not sender.tokens:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    load.close([bystander, sender])
    return max(later - earlier for earlier, later in pairwise(bystander.arrivals)) * 1000
