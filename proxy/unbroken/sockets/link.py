"""An upstream's Responses WebSocket, and one response on it as a turn's attempt."""

import asyncio
from collections.abc import Awaitable, Callable

from aiohttp import WSMsgType
from multidict import CIMultiDict

from unbroken.config import Upstream
from unbroken.dialects.responses import socket as api
from unbroken.dialects.responses.socket import Notice
from unbroken.recovery.failures import Cause, Failure, Verdict
from unbroken.transport.upstream_socket import UpstreamSocket
from unbroken.transport.websocket import DATA
from unbroken.upstreams.headers import Headers
from unbroken.upstreams.outbound import UpstreamError

_SLICE = 1 << 15

PassOn = Callable[[Notice, bytes], Awaitable[None]]


class Link:
    def __init__(self, socket: UpstreamSocket, upstream: Upstream) -> None:
        self.socket = socket
        self.upstream = upstream
        self.opened_at = asyncio.get_running_loop().time()
        self.running: str | None = None
        """The id of the response that began last."""
        self.holds: str | None = None
        """The id of the response that a request can continue. A failure evicts it."""

    async def receive(self) -> tuple[Notice, bytes, WSMsgType] | None:
        while message := await self.socket.receive():
            if message.type in DATA:
                self.note(notice := api.notice_in(message.data), message.data)
                return notice, message.data, message.type
            if message.type is WSMsgType.PING:
                self.socket.write(message.data, WSMsgType.PONG)
        return None

    def ping(self, data: bytes) -> None:
        """A load balancer may drop an idle socket that nobody pings."""
        if not (self.socket.transport.is_closing() or self.socket.transport.get_write_buffer_size()):
            self.socket.write(data, WSMsgType.PING)

    def note(self, notice: Notice, data: bytes) -> None:
        if notice.stream_id is not None:
            return
        if notice.type == "response.created":
            self.running = api.response_id_in(data)
        elif notice.ends_a_response:
            self.holds = None if notice.is_failure else api.response_id_in(data)


class LinkReply:
    """Presents a response's messages as the events of a stream, and a wrapped error as an HTTP one."""

    def __init__(self, link: Link, pass_on: PassOn) -> None:
        """`pass_on` gets the messages that are no part of the response."""
        self.link = link
        self.status = 200
        self.headers: Headers = CIMultiDict({"Content-Type": "text/event-stream"})
        self.first = b""
        self.ended = False
        """Whether the upstream has ended the response, so that the socket is free for another."""
        self.was_spoken_to = False
        self._pass_on = pass_on
        self._consume: Callable[[bytes], None] = lambda data: None
        self._flowing = asyncio.Event()
        self._flowing.set()

    async def begin(self) -> None:
        """Waits for what shows its status. Raises `UpstreamError`."""
        if (event := await self._next()) is None:
            raise UpstreamError(Failure(self.link.socket.cause))
        notice, self.first = event
        if status := notice.http_status:
            self.status, self.headers = status, CIMultiDict(api.headers_of(self.first))
            for name in ("Content-Encoding", "Content-Length"):  # they are not about this message
                self.headers.popall(name, None)

    async def pump(self, consume: Callable[[bytes], None]) -> Cause | None:
        """Events go to `consume` from the read callback. Only what is large or no event wakes this task."""
        self._consume = consume
        await self._hand_over_in_slices(api.as_event(self.first) if self.status == 200 else self.first)
        while not self.ended:
            await self.link.socket.read_with(self._hand_over_arrivals)
            if self.ended:
                break
            await self._let_others_run()
            if (event := await self._next()) is None:
                return self.link.socket.cause
            await self._hand_over_in_slices(api.as_event(event[1]))
        return None

    def _hand_over_arrivals(self) -> bool:
        """Returns whether the next read can be taken in the same way."""
        if not self._flowing.is_set():
            return False
        texts, is_all = self.link.socket.take_texts(self._accepts, _SLICE)
        if texts:
            self._consume(api.as_event(texts[0]) if len(texts) == 1 else b"".join(map(api.as_event, texts)))
        return is_all and not self.ended

    def _accepts(self, data: bytes) -> bool:
        if self.ended or (api.opens_a_delta(data) and data.find(b'"stream_id"') < 0):
            return not self.ended
        if accepted := self._is_its_event(notice := api.notice_in(data)):
            self.link.note(notice, data)
            self.ended = notice.ends_a_response
        return accepted

    async def _hand_over_in_slices(self, data: bytes) -> None:
        for start in range(0, len(data), _SLICE):
            if start:
                await self._let_others_run()
            self._consume(data[start : start + _SLICE])

    async def _let_others_run(self) -> None:
        await asyncio.sleep(0)
        await self._flowing.wait()

    def pause(self) -> None:
        self._flowing.clear()

    def resume(self) -> None:
        self._flowing.set()

    async def _next(self) -> tuple[Notice, bytes] | None:
        while message := await self.link.receive():
            notice, data, _ = message
            if self._is_its_event(notice):
                self.ended = notice.ends_a_response
                return notice, data
            await self._pass_on(notice, data)
        if self.link.socket.cause is Cause.OVERSIZE:
            raise UpstreamError(Failure(Cause.OVERSIZE, Verdict.PERMANENT))
        return None

    def _is_its_event(self, notice: Notice) -> bool:
        """A response that has begun is not refused any more, so a refusal is about the client's message."""
        refuses = self.was_spoken_to and bool(self.first) and 400 <= (notice.http_status or 0) < 500
        return notice.is_an_event and not refuses
