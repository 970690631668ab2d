"""The least that a proxy on aiohttp and uvloop can do: no headers, no parsing, no retry, no log."""

import asyncio
import sys

import aiohttp
import uvloop
from aiohttp import web


async def serve(port, upstream):
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def relay(request):
        async with session.post(upstream + request.path, data=await request.content.read()) as answer:
            response = web.StreamResponse()
            await response.prepare(request)
            async for data in answer.content.iter_any():
                await response.write(data)
        return response

    await asyncio.get_running_loop().create_server(
        web.Server(relay, access_log=None), "127.0.0.1", port, backlog=4096
    )
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1]), sys.argv[2]))
