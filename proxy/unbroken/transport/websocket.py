"""One side of a WebSocket. aiohttp makes the handshake and the frames, and we decide how it ends."""

import asyncio
from typing import Any, NamedTuple

import aiohttp
from aiohttp import WSCloseCode, WSMessage, WSMsgType, web
from multidict import CIMultiDict

from unbroken.telemetry.record import Rejection
from unbroken.transport.rejection import RejectedError
from unbroken.upstreams.headers import Headers

DATA = (WSMsgType.TEXT, WSMsgType.BINARY)
_LONGEST_REASON = 123
_CLOSE_CODES = {
    Rejection.REQUEST_SIZE: WSCloseCode.MESSAGE_TOO_BIG,
    Rejection.ACCESS_TOKEN: WSCloseCode.POLICY_VIOLATION,
    Rejection.SHUTDOWN: WSCloseCode.SERVICE_RESTART,
}


class Close(NamedTuple):
    """A close frame. Where one is optional, None stands for a connection that just ends."""

    code: int
    reason: str = ""

    @classmethod
    def of(cls, refusal: RejectedError) -> "Close":
        return cls(_CLOSE_CODES.get(refusal.reason, WSCloseCode.TRY_AGAIN_LATER), refusal.problem.message)

    def encode(self) -> bytes:
        reason = self.reason.encode()[:_LONGEST_REASON].decode(errors="ignore").encode()
        return self.code.to_bytes(2) + reason if self.code else b""


class Socket:
    """aiohttp's own `receive` answers a cut with a close frame, and its `send` must be awaited."""

    def __init__(self, opened: Any) -> None:
        self.over = False
        """Nothing more will be read."""
        self.closed_with: Close | None = None
        self.violation: int | None = None
        """The close code for the peer's breach of the protocol."""
        self._opened = opened
        self._reader, self._writer = opened._reader, opened._writer
        self.transport: asyncio.Transport = self._writer.transport
        self._said_close = False

    async def receive(self) -> WSMessage | None:
        """The next message, ping or pong, or None at the end. Cancelling it loses nothing."""
        if not self.over:
            try:
                message: WSMessage = await self._reader.read()
                if message.type is not WSMsgType.CLOSE:
                    return message
                self.closed_with = Close(message.data, message.extra or "")
            except aiohttp.WebSocketError as error:
                self.violation = error.code
            except (aiohttp.EofStream, aiohttp.ClientError, OSError):
                pass
        self.over = True
        return None

    def write(self, data: bytes, kind: WSMsgType = WSMsgType.TEXT) -> None:
        """Uncompressed and at once. If the connection has ended, `receive` tells of that."""
        if not (self._said_close or self.transport.is_closing()):
            self._writer._write_websocket_frame(data, kind, 0)

    def say_close(self, close: Close) -> None:
        self.write(close.encode(), WSMsgType.CLOSE)
        self._said_close = True


def wants_websocket(request: web.BaseRequest) -> bool:
    return request.headers.get("Upgrade", "").lower() == "websocket"


def offered_protocols(request: web.BaseRequest) -> list[str]:
    """Raises `RejectedError` if the request is no valid handshake."""
    names = ",".join(request.headers.getall("Sec-WebSocket-Protocol", ())).split(",")
    offered = [name.strip() for name in names if name]
    if not web.WebSocketResponse(protocols=offered).can_prepare(request):
        raise RejectedError(Rejection.BAD_REQUEST, 400, "the WebSocket handshake is not valid")
    return offered


def without_handshake(headers: Headers) -> Headers:
    """Each side's handshake is aiohttp's to make."""
    ours = ("sec-websocket-", "content-length")
    return CIMultiDict(pair for pair in headers.items() if not pair[0].lower().startswith(ours))
