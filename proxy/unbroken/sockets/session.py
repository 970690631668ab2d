"""A client's Responses WebSocket. Each plain request on it is a turn, and all else is relayed."""

import asyncio
from collections.abc import Coroutine
from functools import partial
from typing import Any

from aiohttp import WSCloseCode, WSMessage, WSMsgType

from unbroken.dialects import RESPONSES
from unbroken.dialects.jsontext import Document
from unbroken.dialects.responses import socket as api
from unbroken.dialects.responses.conversation import Conversation, Traffic
from unbroken.dialects.responses.socket import Notice
from unbroken.recovery import messages as m
from unbroken.recovery.failures import Reason
from unbroken.recovery.memory import Share
from unbroken.sockets.asked import Asked
from unbroken.sockets.carrier import SocketCarrier
from unbroken.sockets.host import Host
from unbroken.sockets.link import Link
from unbroken.sockets.outlet import SocketOutlet
from unbroken.telemetry.record import Outcome, Record
from unbroken.transport.client import HandshakeRefusedError
from unbroken.transport.client_socket import ClientSocket
from unbroken.transport.dial import Dial
from unbroken.transport.rejection import RejectedError
from unbroken.transport.threads import in_a_thread_if_large
from unbroken.transport.websocket import Close
from unbroken.upstreams import outbound
from unbroken.upstreams.outbound import UpstreamError

_TO_HTTP = Close(WSCloseCode.SERVICE_RESTART, "unbroken: go on over HTTP")
_BROKEN = Close(WSCloseCode.INTERNAL_ERROR, "unbroken: the upstream's socket was lost")
_SERVERS_TROUBLE = (1001, 1011, 1012, 1013, 1014)
_LOOK_EVERY = 0.02


class Session:
    def __init__(self, client: ClientSocket, link: Link | None, host: Host) -> None:
        self.client = client
        self.relayed_a_request = False
        self._link = link
        """None while a turn has it, and when the next request must open one."""
        self._host = host
        self._conversation = Conversation()
        self._kept = Share(host.bodies)
        self._traffic = Traffic()
        self._ending: asyncio.Future[Close | None] = asyncio.get_running_loop().create_future()
        self._tasks: set[asyncio.Task[None]] = set()
        self._listening: asyncio.Task[None] | None = None
        self._turn: asyncio.Task[None] | None = None
        self._playing: tuple[Record, SocketCarrier] | None = None

    @property
    def is_busy(self) -> bool:
        return self._turn is not None or self._traffic.is_busy

    async def run(self) -> Close | None:
        """Returns how the client's socket is to end."""
        self._start(self._read())
        self._listen()
        try:
            await self.client.until_refused_or(self._ending)
            return self._ending.result() if self._ending.done() else None
        finally:
            self._end(None)
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            self._kept.resize(0)
            if self._link:
                self._link.socket.end(self.client.closed_with or Close(WSCloseCode.GOING_AWAY))

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (bug := task.exception()) and not self._ending.done():
            self._ending.set_exception(bug)

    def _end(self, close: Close | None) -> None:
        if not self._ending.done():
            self._ending.set_result(close)

    async def _read(self) -> None:
        client = self.client
        while message := await client.receive():
            if message.type is WSMsgType.PING:
                await client.send(message.data, WSMsgType.PONG)
                if link := self._playing[1].sent_last if self._playing else self._link:
                    link.ping(message.data)
            elif message.type is not WSMsgType.PONG:
                await self._take(message)
            del message  # or it would stay in memory, uncounted, until the next one
        self._end(client.closed_with or (Close(client.violation) if client.violation else None))

    async def _take(self, message: WSMessage) -> None:
        data: bytes = message.data
        read = partial(api.fields_of, data if message.type is WSMsgType.TEXT else b"")
        fields = await in_a_thread_if_large(len(data), read)
        spoken_to = await self._wait_for_turn_or_its_link()
        if self._ending.done():
            return
        is_request = fields.get("type") == api.CREATE
        is_plain = is_request and not fields.has("stream_id") and not spoken_to and self._traffic.is_settled
        if is_plain and fields.get("generate") is not False:
            self._stop_listening()
            self._turn = self._start(self._play(data, fields))
        elif link := spoken_to or await self._own_link():
            self._conversation.expect(None, 0)
            if is_request:
                self.relayed_a_request |= not is_plain
                await self._relay_request(link, data, fields, is_followed=is_plain)
            else:
                renamed = self._conversation.with_real_ids(fields, spoken_to.running if spoken_to else None)
                await self._relay(link, renamed or data, fields, message.type)

    async def _relay(
        self, link: Link, data: bytes, fields: Document, kind: WSMsgType = WSMsgType.TEXT
    ) -> None:
        if link.socket.over:
            self._end(link.socket.closed_with)
        else:
            self._traffic.said(fields)
            await link.socket.send(data, kind)

    async def _wait_for_turn_or_its_link(self) -> Link | None:
        """A message must reach the attempt that the client is getting, so none may take its place."""
        while self._turn:
            driver = self._host.driver_of(self._playing[0]) if self._playing else None
            leader = driver and not driver.turn.concluding and driver.turn.attempt
            reply = self._playing[1].replies.get(leader.number) if leader and self._playing else None
            if driver and leader and reply and not reply.ended and (reply.first or not leader.number):
                reply.was_spoken_to = True
                driver.tell(m.ClientIntervened())
                return reply.link
            await asyncio.wait([self._turn], timeout=_LOOK_EVERY)
            self.client.answer_waiting_ping()
        return None

    async def _own_link(self) -> Link | None:
        if self._link is None:
            try:
                self._link = await self._host.open_link(Dial(expendable=False))
                self._listen()
            except (UpstreamError, HandshakeRefusedError):
                self._end(_BROKEN)
        return self._link

    async def _understand(self, data: bytes, fields: Document, record: Record, share: Share) -> Asked:
        return await Asked.read(data, fields, self._conversation, self._host, record, share)

    def _follow(self, asked: Asked) -> None:
        """What is only remembered may fill half of the memory for requests, and no more."""
        limits, others = self._host.limits, self._host.bodies.used - self._kept.size
        self._conversation.expect(asked.in_full, min(limits.request_size, limits.requests_size // 2 - others))

    async def _relay_request(self, link: Link, data: bytes, fields: Document, is_followed: bool) -> None:
        """It still loses our fragments, and gets the route's model."""
        share = Share(self._host.bodies)
        try:
            asked = await self._understand(data, fields, self._host.new_record(), share)
            if is_followed:
                self._follow(asked)

            def write() -> bytes:
                return asked.message_for(link, outbound.build(asked.call, 0).body, may_be_short=True)

            await self._relay(link, await in_a_thread_if_large(len(asked.call.body), write), fields)
        except RejectedError as rejected:
            _, body = RESPONSES.error_response(rejected.problem)
            error = api.wrapped(rejected.problem.status, rejected.headers, body, fields.get("stream_id"))
            await self.client.send(error)
        finally:
            share.resize(0)

    async def _play(self, data: bytes, fields: Document) -> None:
        host, record = self._host, self._host.new_record()
        outlet, before = SocketOutlet(self.client, record, self._overhear), self._conversation.latest
        last: Link | None = None

        async def work(share: Share) -> None:
            nonlocal last
            self._follow(asked := await self._understand(data, fields, record, share))
            link, self._link = self._link, None
            if link and asked.call.repeatable and host.is_outdated(link):
                link.socket.end(Close(WSCloseCode.OK))
                link = None
            carrier = SocketCarrier(asked, link, host.client, host.open_link, self._pass_on)
            self._playing = record, carrier
            try:
                await host.play(asked.call, outlet, record, carrier.send)
            finally:
                self._link, self._playing, last = carrier.close(record.answering), None, carrier.sent_last
            latest = self._conversation.latest
            if latest and latest is not before:
                reply = carrier.replies.get(record.answering)
                latest.real_id = reply.link.holds if reply else None

        try:
            await host.recorded(record, outlet, work)
        finally:
            self._turn = None
        self._conversation.expect(None, 0)
        self._after(record, outlet, last)

    def _after(self, record: Record, outlet: SocketOutlet, last: Link | None) -> None:
        """`last` is the socket of the turn's latest attempt on one."""
        was_lost = last is not None and self._link is not last
        if record.outcome is Outcome.MOVED:
            self._host.refuse_next_upgrade()
            self._end(_TO_HTTP)
        elif record.reason is Reason.SHUTDOWN:
            self._end(Close(WSCloseCode.SERVICE_RESTART))
        elif outlet.ends_the_socket or (was_lost and not self._traffic.is_settled):
            self._end(last.socket.closed_with if last else _BROKEN)
        else:
            self._listen()

    def _overhear(self, data: bytes) -> None:
        self._remember(api.notice_in(data), data)

    def _remember(self, notice: Notice, data: bytes) -> None:
        self._conversation.hear(notice, data)
        self._kept.resize(self._conversation.size)

    async def _pass_on(self, notice: Notice, data: bytes, kind: WSMsgType = WSMsgType.TEXT) -> None:
        self._traffic.heard(notice)
        if notice.is_an_event:
            self._remember(notice, data)
        await self.client.send(data, kind)

    def _listen(self) -> None:
        self._listening = self._start(self._relay_from(self._link)) if self._link else None

    def _stop_listening(self) -> None:
        if self._listening:
            self._listening.cancel()

    async def _relay_from(self, link: Link) -> None:
        while message := await link.receive():
            await self._pass_on(*message)
        close, self._link = link.socket.closed_with, None
        link.socket.end(close)
        if not (self._can_go_on_elsewhere() and (close is None or close.code in _SERVERS_TROUBLE)):
            self._end(close)

    def _can_go_on_elsewhere(self) -> bool:
        """A client that would be moved to HTTP opens its own new socket, and sends its whole history."""
        latest = self._conversation.latest
        is_known = latest is None or latest.stored or latest.items is not None
        return is_known and self._traffic.is_settled and not self._host.moves_to_http
