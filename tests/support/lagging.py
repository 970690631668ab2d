"""A client on a narrow socket, which reads only when it is told to."""

import asyncio
import socket
from contextlib import asynccontextmanager

from tests.support.rig import Result

BODY = b'{"stream":true,"model":"scripted","messages":[]}'
CHAT = b"POST /test/v1/chat/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(BODY), BODY)


class Laggard:
    """Speaks HTTP/1.0, so that a body needs no unframing, and reads nothing unless it is told to."""

    def __init__(self, connection):
        self._connection = connection
        self._received = bytearray()

    async def read(self):
        data = await asyncio.wait_for(asyncio.get_running_loop().sock_recv(self._connection, 1 << 16), 20)
        self._received += data
        return data

    async def rest(self, pause=0.0):
        aborted = False
        try:
            while await self.read():  # noqa: ASYNC110
                await asyncio.sleep(pause)
        except ConnectionResetError:
            aborted = True
        head, _, body = bytes(self._received).partition(b"\r\n\r\n")
        return Result("chat", int(head.split()[1]), {}, body, aborted)


@asynccontextmanager
async def lagging(rig, request=CHAT):
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        connection.connect(("127.0.0.1", rig.proxy.config.listen.port))
        connection.sendall(request)
        connection.setblocking(False)
        yield Laggard(connection)
