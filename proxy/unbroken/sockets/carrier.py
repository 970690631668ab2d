"""Carries one turn's attempts: over a WebSocket to the first upstream, and over HTTP to any other."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

from aiohttp import WSCloseCode

from unbroken.dialects.responses.socket import is_cured_by_a_new_socket
from unbroken.recovery import messages as m
from unbroken.recovery.failures import Cause, Failure
from unbroken.recovery.verdicts import judge_response
from unbroken.sockets.asked import Asked
from unbroken.sockets.link import Link, LinkReply, PassOn
from unbroken.transport.client import Client, HandshakeRefusedError
from unbroken.transport.dial import Dial
from unbroken.transport.driver import Reply
from unbroken.transport.threads import in_a_thread_if_large
from unbroken.transport.websocket import Close
from unbroken.upstreams.outbound import Call, Outbound, UpstreamError


def is_ours_to_mend(refusal: HandshakeRefusedError, call: Call) -> bool:
    """Only an overload is known to hold over HTTP too. Other refusals, even a 429, may be about sockets."""
    failure = judge_response(refusal.status, refusal.headers, refusal.body, time.time())
    return len(call.route.upstreams) > 1 or (failure.turned_away and refusal.status != 429)


class _Refusal:
    """The answer to an upgrade, as the answer to the attempt."""

    def __init__(self, refusal: HandshakeRefusedError) -> None:
        self.status, self.headers, self._body = refusal.status, refusal.headers, refusal.body

    async def pump(self, consume: Callable[[bytes], None]) -> None:
        consume(self._body)

    def pause(self) -> None: ...

    def resume(self) -> None: ...


class SocketCarrier:
    """Only the first attempt takes the socket that is open. After a failure, its state is in doubt."""

    def __init__(
        self,
        asked: Asked,
        link: Link | None,
        client: Client,
        open_link: Callable[[Dial], Awaitable[Link]],
        pass_on: PassOn,
    ) -> None:
        self.replies: dict[int, LinkReply] = {}
        """Of the attempts whose request has left."""
        self.sent_last: Link | None = None
        self._asked = asked
        self._idle = link
        """Open, with no response running."""
        self._busy: list[Link] = []
        self._client = client
        self._open_link = open_link
        self._pass_on = pass_on

    @asynccontextmanager
    async def send(self, built: Outbound, dial: Dial, request: m.Request) -> AsyncIterator[Reply]:
        if request.upstream or built.adapt or built.method != "POST":  # a fallback may have no WebSocket
            async with self._client.send(built, dial, request.fresh_connection) as answer:
                yield answer
            return
        try:
            link, is_new = await self._link_for(request, dial)
        except HandshakeRefusedError as refusal:
            if refusal.status < 400:
                raise UpstreamError(Failure(Cause.MALFORMED)) from None
            if not is_ours_to_mend(refusal, self._asked.call):  # directly, its socket would have been lost
                raise UpstreamError(Failure(Cause.FIN)) from None
            yield _Refusal(refusal)
            return
        reply = LinkReply(link, self._pass_on)
        self._busy.append(link)
        try:
            await self._ask(reply, built, request.attempt, is_new)
            dial.answered()
            yield reply
        finally:
            dial.expendable(False)  # between turns, a lost path is ridden out as the client's would be
            dial.hang_up(keep_connection=True)
            self._release(link, is_free=reply.ended)

    def close(self, answering: int) -> Link | None:
        """Returns the socket that is left for the next turn. `answering` had the last word."""
        for link in list(self._busy):
            self._release(
                link, is_free=any(reply.ended for reply in self.replies.values() if reply.link is link)
            )
        replaced = [reply.link for attempt, reply in self.replies.items() if attempt != answering]
        if self._idle and self._idle in replaced:  # an `error` can be followed by a `response.failed`
            self._idle.socket.end(Close(WSCloseCode.OK))
            return None
        return self._idle

    async def _link_for(self, request: m.Request, dial: Dial) -> tuple[Link, bool]:
        """Also returns whether it is new."""
        if request.attempt or self._idle is None:
            return await self._open_link(dial), True
        link, self._idle = self._idle, None
        transport = link.socket.transport
        peer = None if transport.is_closing() else transport.get_extra_info("peername")
        dial.connected(transport, peer[0] if peer else None, reused=True)
        return link, False

    async def _ask(self, reply: LinkReply, built: Outbound, attempt: int, is_new: bool) -> None:
        asked, link = self._asked, reply.link
        write = partial(asked.message_for, link, built.body, may_be_short=not is_new)
        await link.socket.send(await in_a_thread_if_large(len(built.body), write))
        self.replies[attempt], self.sent_last = reply, link
        await reply.begin()
        # A client that would be moved to HTTP opens a new socket by itself at these errors.
        can_renew = not is_new and asked.call.repeatable and not asked.call.profile.moves_to_http
        if can_renew and reply.ended and not reply.was_spoken_to and is_cured_by_a_new_socket(reply.first):
            raise UpstreamError(Failure(Cause.STALE_CONNECTION, turned_away=True))

    def _release(self, link: Link, is_free: bool) -> None:
        if link not in self._busy:
            return
        self._busy.remove(link)
        if not is_free:
            link.socket.end(None)
            return
        if self._idle:
            self._idle.socket.end(Close(WSCloseCode.OK))
        self._idle = link
