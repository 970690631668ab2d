"""A client's WebSocket to us, held to the limits on size, memory and pace."""

import asyncio
from contextlib import suppress
from itertools import islice
from typing import Any

from aiohttp import WSCloseCode, WSMessage, WSMsgType, web

from unbroken.config import Limits
from unbroken.recovery.memory import Share
from unbroken.telemetry.record import Rejection
from unbroken.transport.outlet import MOST_BUFFERED, ClientOutlet
from unbroken.transport.rejection import RejectedError
from unbroken.transport.upload import SLOWEST, reserve, too_large
from unbroken.transport.upstream_socket import UpstreamSocket
from unbroken.transport.websocket import DATA, Close, Socket

_CONTROL_HEADER = 6
_WORTH_TIMING = 1 << 16


def _head_for(size: int) -> bytes:
    """Of a whole text message from a server."""
    if size < 126:
        return b"\x81%c" % size
    return b"\x81\x7e" + size.to_bytes(2) if size < 1 << 16 else b"\x81\x7f" + size.to_bytes(8)


class ClientSocket(Socket):
    """It offers no compression, so what a message takes in memory is counted as it arrives."""

    def __init__(
        self, opened: Any, request: web.BaseRequest, outlet: ClientOutlet, limits: Limits, share: Share
    ) -> None:
        super().__init__(opened)
        self._loop = asyncio.get_running_loop()
        self.refusal: asyncio.Future[RejectedError] = self._loop.create_future()
        """Set when it must end for a reason of ours."""
        self.drain = outlet.drain
        self._limits, self._share = limits, share
        self._arriving = self._in_hand = 0
        self._answered: WSMessage | None = None
        self._timer: asyncio.Handle | None = None
        request.protocol._payload_parser = self

    @classmethod
    async def accept(
        cls,
        request: web.BaseRequest,
        outlet: ClientOutlet,
        upstream: UpstreamSocket | None,
        limits: Limits,
        share: Share,
    ) -> "ClientSocket":
        opened = web.WebSocketResponse(
            protocols=[upstream.protocol] if upstream and upstream.protocol else [],
            compress=False,
            decode_text=False,
            max_msg_size=limits.request_size,
        )
        opened.headers.extend(upstream.headers if upstream else {})
        opened.headers.update(outlet.own_headers)
        outlet.status = 101
        await opened.prepare(request)
        return cls(opened, request, outlet, limits, share)

    async def receive(self) -> WSMessage | None:
        self._in_hand = 0
        self._count()
        message = await super().receive()
        if message and message.type in DATA:
            self._in_hand = len(message.data)
        elif message:
            self._arriving = max(self._arriving - _CONTROL_HEADER - len(message.data), 0)
        elif self.violation == WSCloseCode.MESSAGE_TOO_BIG:
            self.refuse(too_large(self._limits))
        return message

    async def send(self, data: bytes, kind: WSMsgType = WSMsgType.TEXT) -> None:
        self.write(data, kind)
        if self.lags:
            await self.drain()

    def answer_waiting_ping(self) -> None:
        """The latest one, while a message holds up `receive`. A client closes a socket that gives no pong."""
        waiting = (message for message, _ in reversed(self._reader._buffer))
        ping = next((message for message in waiting if message.type is WSMsgType.PING), None)
        if ping and ping is not self._answered and not self.lags:
            self._answered = ping
            self.write(ping.data, WSMsgType.PONG)

    def write_all(self, texts: list[bytes]) -> None:
        """In one write, where aiohttp would make a system call and a TLS record for each."""
        if len(texts) == 1:
            self.write_text(texts[0])
        elif not (self._said_close or self.transport.is_closing()):
            self.transport.write(b"".join([_head_for(len(text)) + text for text in texts]))

    def write_text(self, text: bytes) -> bool:
        """Returns False if the client lags."""
        transport, size = self.transport, len(text)
        if self._said_close or transport.is_closing():
            return True
        if size < MOST_BUFFERED:
            transport.write(_head_for(size) + text)
        else:
            transport.writelines((_head_for(size), text))  # with no copy
        return transport.get_write_buffer_size() < MOST_BUFFERED

    @property
    def lags(self) -> bool:
        return not self.transport.is_closing() and self.transport.get_write_buffer_size() >= MOST_BUFFERED

    def refuse(self, refusal: RejectedError) -> None:
        if not self.refusal.done():
            self.refusal.set_result(refusal)

    async def until_refused_or(self, *ends: asyncio.Future[Any]) -> None:
        await asyncio.wait([self.refusal, *ends], return_when=asyncio.FIRST_COMPLETED)

    async def end(self, close: Close | None, patience: float) -> None:
        """Waits for the client's answer, since a close with its bytes unread would discard ours."""
        if close:
            self.say_close(close)
        await self.drain()
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                while close and await self.receive():
                    pass
                if close and not self.closed_with:  # we no longer read its frames
                    await asyncio.sleep(min(patience, 1.0))
        self.transport.close()

    def feed_data(self, data: bytes) -> tuple[bool, bytes]:
        """Stands between the connection and aiohttp's parser."""
        if parser := self._opened._parser:
            queued = len(self._reader._buffer)
            parser.feed_data(data)
            new = islice(reversed(self._reader._buffer), len(self._reader._buffer) - queued)
            if any(message.type in DATA for message, _ in new):
                self._arriving = 0
                self._stop_timing()
            else:
                self._arriving += len(data)
            if self._arriving > _WORTH_TIMING and self._timer is None:
                self._check_pace(None)
            self._count()
        return False, b""

    def feed_eof(self) -> None:
        self._stop_timing()
        self._reader.feed_eof()

    def _count(self) -> None:
        if self._opened._parser is None:
            return
        size = self._arriving + self._reader._size + self._in_hand
        try:
            if size > max(self._share.size, _WORTH_TIMING):
                reserve(0, size, self._limits, self._share)
            else:
                self._share.resize(size)
        except RejectedError as refusal:
            self._stop_reading(refusal.with_traceback(None))  # whose frames hold the parser

    def _check_pace(self, before: int | None) -> None:
        patience = self._limits.client_timeout
        if self._arriving <= _WORTH_TIMING:  # those bytes were pings
            self._timer = None
        elif before is None or self._reader._buffer or self._arriving >= before + SLOWEST * patience:
            self._timer = self._loop.call_later(patience, self._check_pace, self._arriving)
        else:
            message = f"a message arrived too slowly (limits.client_timeout: {patience:g}s)"
            self._stop_reading(RejectedError(Rejection.CLIENT_TIMEOUT, 408, message))

    def _stop_timing(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _stop_reading(self, refusal: RejectedError) -> None:
        """Drops the parser, and with it the unfinished message."""
        self._opened._parser = None
        self._share.resize(0)
        self.refuse(refusal)
        self.feed_eof()
