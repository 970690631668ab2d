"""A listening socket, with every aiohttp default that would break a streaming proxy turned off."""

import asyncio
import errno
import os

from aiohttp import web

from unbroken.config import Address
from unbroken.server.proxy import Handler
from unbroken.transport.client import LONGEST_HEADER


class ListenError(Exception):
    """Its text is the whole message for the user."""


class Listener:
    def __init__(self, handler: Handler, patience: float) -> None:
        self._http = web.Server(
            handler,
            handler_cancellation=True,
            auto_decompress=False,
            access_log=None,
            keepalive_timeout=patience,  # also bounds the wait for a request's headers
            max_line_size=LONGEST_HEADER,
            max_field_size=LONGEST_HEADER,
        )
        self._socket: asyncio.Server | None = None
        self.address = Address()

    async def open(self, address: Address, flag: str) -> None:
        """`flag` is how the user can choose another address."""
        try:
            self._socket = await asyncio.get_running_loop().create_server(
                self._http, address.host, address.port, backlog=4096
            )
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                cause = "the port is in use, perhaps by another unbroken"
                advice = (
                    f"stop that program, or pass {flag} {Address(address.host, address.port % 65535 + 1)}"
                )
            else:
                cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
                advice = f"pass {flag} with an address of this machine and a port above 1023"
            raise ListenError(f"cannot listen on {address}: {cause}; {advice}") from None
        self.address = Address(address.host, self._socket.sockets[0].getsockname()[1])

    def stop_accepting(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None

    async def close(self) -> None:
        self.stop_accepting()
        self._http.pre_shutdown()
        await self._http.shutdown(0.05)
