"""A provider whose streams run for exactly as long as a test wants."""

import asyncio
from itertools import count

from aiohttp import web

from tests.deploy.instance import PATIENCE
from tests.support.rig import ANSWER, again, stream_of, until
from unbroken.faults.breaks import reset
from unbroken.faults.provider import Fault
from unbroken.faults.scripts import APIS


class PausingProvider:
    """A request made by `begin` pauses in its thinking until `resume`; any other is answered at once."""

    def __init__(self):
        self.url = None
        self._paused = {}
        self._seen = set()
        self._numbers = count()

    def begin(self, ask, api="chat", then="finish"):
        """Call `ask` in a task. After the pause the stream will `finish`, or be `cut`."""
        return asyncio.create_task(ask(api, user=f"{then} {next(self._numbers)}"))

    async def has_paused(self, streams):
        await until(lambda: len(self._paused) == streams, PATIENCE)

    def resume(self):
        while self._paused:
            self._paused.popitem()[1].set()

    async def handle(self, request):
        name = next(name for name, api in APIS.items() if api.path == request.raw_path)
        api, user = APIS[name], (await request.json()).get("user")
        if user is None or user in self._seen:
            return web.Response(body=stream_of(name, again(ANSWER)), content_type=api.content_type)
        self._seen.add(user)

        pieces = api.pieces(ANSWER)
        middle = Fault("stall", "thinking").position(pieces)
        response = web.StreamResponse(headers={"Content-Type": api.content_type})
        await response.prepare(request)
        await response.write(b"".join(piece.data for piece in pieces[:middle]))
        resumed = self._paused[user] = asyncio.Event()
        await resumed.wait()
        if user.startswith("cut"):
            await reset(request, response, api)
        else:
            await response.write(b"".join(piece.data for piece in pieces[middle:]))
        return response
