"""Where a turn's bytes go."""

import asyncio
import socket
import struct
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress

from aiohttp import web
from multidict import CIMultiDict

from unbroken.dialects import CHAT
from unbroken.dialects.base import Dialect
from unbroken.recovery.failures import Problem
from unbroken.telemetry.record import Record, Rejection
from unbroken.upstreams.headers import Headers

MOST_BUFFERED = 1 << 18
_READ_BEFORE_RESET = 0.15  # Node drops what it has not read yet when the reset arrives
_ONE_WRITE = 1 << 14


class Outlet(ABC):
    """`open`, then `send` as often as needed, then `finish` or `abort`. Only the last two ever wait."""

    status: int | None = None
    """Set once it is open."""

    @abstractmethod
    def open(self, status: int, headers: Headers) -> None: ...

    @abstractmethod
    def send(self, data: bytes) -> bool:
        """Returns False when the reader lags, and the sender should await `drain` before it reads on."""

    @abstractmethod
    async def drain(self) -> None: ...

    @abstractmethod
    async def finish(self) -> None: ...

    @abstractmethod
    async def abort(self) -> None:
        """End in a way that no client can take for success."""

    async def answer(self, status: int, headers: Headers, body: bytes) -> None:
        self.open(status, headers)
        if body:
            self.send(body)
        await self.finish()

    async def complain(self, dialect: Dialect | None, problem: Problem, headers: Mapping[str, str]) -> None:
        """Answer with an error of our own, in the dialect's shape."""
        own, body = (dialect or CHAT).error_response(problem)
        await self.answer(
            problem.status, CIMultiDict({**own, **headers, "Content-Length": str(len(body))}), body
        )


class ClientOutlet(Outlet):
    """A client's connection. The body is written straight to the transport, so that sending needs no task."""

    def __init__(self, request: web.BaseRequest, record: Record, patience: float) -> None:
        assert request.transport is not None
        self._request = request
        self._transport = request.transport
        self._record = record
        self._patience = patience
        self._opening: asyncio.Task[None] | None = None
        self._early: list[bytes] | None = []  # sent before the headers have left
        self._chunked = False
        self.own_headers = {"Unbroken-Request-Id": record.id}
        self.response = web.StreamResponse()

    def open(self, status: int, headers: Headers) -> None:
        self.status = self._record.status = status
        self.response = web.StreamResponse(status=status, headers=headers)
        self.response.headers.update(self.own_headers)
        self._opening = asyncio.create_task(self._send_headers())

    def send(self, data: bytes) -> bool:
        transport = self._transport
        if self._early is not None:
            self._early.append(data)
            return len(data) < MOST_BUFFERED
        if transport.is_closing():
            return True  # the handler is about to be cancelled
        if not self._chunked:
            transport.write(data)
        elif len(data) < _ONE_WRITE:
            transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        else:
            transport.writelines((b"%x\r\n" % len(data), data, b"\r\n"))
        return transport.get_write_buffer_size() < MOST_BUFFERED

    async def drain(self) -> None:
        """A client that reads nothing for `limits.client_timeout` is dropped."""
        if self._opening is not None:
            await asyncio.shield(self._opening)
        while not self._transport.is_closing() and (unsent := self._transport.get_write_buffer_size()):
            try:
                async with asyncio.timeout(self._patience):
                    return await self._request.writer.drain()
            except ConnectionError:
                return None
            except TimeoutError:
                if self._transport.get_write_buffer_size() >= unsent:
                    self._record.rejection = Rejection.CLIENT_TIMEOUT
                    self._reset()
        return None

    async def finish(self) -> None:
        await self.drain()  # aiohttp ends the body when the handler returns

    async def abort(self) -> None:
        try:
            await self.drain()
            await asyncio.sleep(_READ_BEFORE_RESET)
        finally:
            self._reset()

    async def _send_headers(self) -> None:
        with suppress(ConnectionError):
            await self.response.prepare(self._request)
        self._chunked = "Transfer-Encoding" in self.response.headers
        early, self._early = self._early, None
        if early and self._request.method != "HEAD":
            self.send(b"".join(early))

    def _reset(self) -> None:
        if self._transport.is_closing():
            return
        with suppress(OSError):
            linger = struct.pack("ii", 1, 0)
            self._transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        self._transport.abort()
