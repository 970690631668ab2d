"""A WebSocket of an API that we do not know, relayed message by message."""

import asyncio

from aiohttp import WSCloseCode

from unbroken.transport.client_socket import ClientSocket
from unbroken.transport.upstream_socket import UpstreamSocket
from unbroken.transport.websocket import DATA, Close

_QUIET = 2.0  # seconds without a message, after which it counts as idle


class Relay:
    def __init__(self, client: ClientSocket, upstream: UpstreamSocket, patience: float) -> None:
        self.client = client
        self._upstream = upstream
        self._patience = patience
        self._clock = asyncio.get_running_loop().time
        self._last_message = self._clock()

    @property
    def is_busy(self) -> bool:
        return self._clock() < self._last_message + _QUIET

    async def run(self) -> bool:
        """Returns whether it ended with a close frame."""
        client, upstream = self.client, self._upstream
        pumps = [asyncio.create_task(self._pump(*way)) for way in ((client, upstream), (upstream, client))]
        try:
            await client.until_refused_or(*pumps)
            if orderly := bool(client.closed_with or upstream.closed_with):
                await asyncio.wait(pumps, timeout=self._patience)  # the other side reads on, and answers
            return orderly
        finally:
            for pump in pumps:
                pump.cancel()
            was_cut = client.over and not (client.closed_with or client.refusal.done())
            upstream.end(None if was_cut else Close(WSCloseCode.GOING_AWAY))

    async def _pump(
        self, source: ClientSocket | UpstreamSocket, target: ClientSocket | UpstreamSocket
    ) -> None:
        while message := await source.receive():
            if message.type in DATA:
                self._last_message = self._clock()
            await target.send(message.data, message.type)
            del message  # or it would stay in memory, uncounted, until the next one
        if source.closed_with:
            target.say_close(source.closed_with)
