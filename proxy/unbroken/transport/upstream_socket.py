"""Our WebSocket to an upstream, whose messages are taken straight from the read callback."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from aiohttp import WSCloseCode, WSMsgType
from aiohttp.compression_utils import ZLibCompressor

from unbroken.config import Limits
from unbroken.recovery.failures import Cause
from unbroken.transport.client import Client
from unbroken.transport.dial import Dial
from unbroken.transport.websocket import Close, Socket, without_handshake
from unbroken.upstreams.headers import Headers
from unbroken.upstreams.outbound import Outbound

_COMPRESSED_AT_ONCE = 1 << 14


class _Watch:
    """Stands between an upstream's connection and aiohttp's parser."""

    def __init__(self, parser: Any, take: Callable[[], bool]) -> None:
        self.parser = parser
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._take = take

    def feed_data(self, data: bytes) -> tuple[bool, bytes]:
        failed, rest = self.parser.feed_data(data)
        try:
            if failed or not (self.done.done() or self._take()):
                self._end()
        except Exception as bug:  # the event loop would log it and report a cut
            self.done.set_exception(bug)
        return failed, rest

    def feed_eof(self) -> None:
        self.parser.feed_eof()
        self._end()

    def _end(self) -> None:
        if not self.done.done():
            self.done.set_result(None)


class UpstreamSocket(Socket):
    def __init__(self, opened: Any, headers: Headers) -> None:
        super().__init__(opened)
        self.protocol: str | None = opened.protocol
        self.headers = without_handshake(headers)
        if bits := opened.compress:  # at zlib's usual level, as clients do; aiohttp's sends a fifth more
            self._writer._compressobj = ZLibCompressor(wbits=-bits, max_sync_chunk_size=_COMPRESSED_AT_ONCE)

    @classmethod
    async def open(
        cls, client: Client, outbound: Outbound, dial: Dial, limits: Limits, protocols: list[str]
    ) -> "UpstreamSocket":
        """Raises `UpstreamError` or `HandshakeRefusedError`."""
        compress = "permessage-deflate" in outbound.headers.get("Sec-WebSocket-Extensions", "")
        outbound.headers = without_handshake(outbound.headers)
        return cls(
            await client.websocket(outbound, dial, protocols, compress, limits.event_size), dial.handshake
        )

    @property
    def cause(self) -> Cause:
        """Of its end."""
        if self.violation:
            return Cause.OVERSIZE if self.violation == WSCloseCode.MESSAGE_TOO_BIG else Cause.MALFORMED
        was_reset = isinstance(self._writer.protocol.exception(), OSError)
        return Cause.RESET if was_reset and not self.closed_with else Cause.FIN

    async def read_with(self, take: Callable[[], bool]) -> None:
        """Call `take` now and after each read, waking no task, until it returns False or the reads end."""
        protocol = self._writer.protocol
        if not take() or self._reader.is_eof() or protocol._payload_parser is None:
            return
        watch = protocol._payload_parser = _Watch(protocol._payload_parser, take)
        try:
            await watch.done
        finally:
            if protocol._payload_parser is watch:
                protocol._payload_parser = watch.parser

    def take_texts(self, accepts: Callable[[bytes], bool], room: int) -> tuple[list[bytes], bool]:
        """The waiting messages that fit in `room`, for as long as it `accepts`; and whether that is all."""
        waiting, read = self._reader._buffer, self._reader.read
        texts: list[bytes] = []
        while waiting:
            message, size = waiting[0]
            room -= size
            if room < 0 or message.type is not WSMsgType.TEXT or not accepts(message.data):
                return texts, False
            texts.append(message.data)
            next(read().__await__(), None)  # it returns at once, and keeps the queue's account
        return texts, True

    async def send(self, data: bytes, kind: WSMsgType = WSMsgType.TEXT) -> None:
        with suppress(ConnectionError):  # `receive` tells of that, after what the upstream had sent
            await self._writer.send_frame(data, kind)

    def end(self, close: Close | None) -> None:
        self.over = True
        if close:
            self.say_close(close)
        if close is None or self.transport.get_write_buffer_size():
            self.transport.abort()  # closing would wait for a peer that may be dead
        self._opened._response.close()
