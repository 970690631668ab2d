"""The front door for WebSockets: the handshake, and how long a socket may stay."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import TYPE_CHECKING

from aiohttp import web
from msgspec.structs import replace

from unbroken import agents
from unbroken.config import Limits
from unbroken.dialects import RESPONSES
from unbroken.dialects.responses.socket import is_socket_path
from unbroken.recovery.explain import explain
from unbroken.recovery.failures import Cause, Failure, Phase, Reason
from unbroken.recovery.memory import Share
from unbroken.recovery.policy import Seal
from unbroken.recovery.report import Unprotected
from unbroken.recovery.verdicts import judge_response
from unbroken.server import guard
from unbroken.server.admission import Admit
from unbroken.sockets.carrier import is_ours_to_mend
from unbroken.sockets.link import Link
from unbroken.sockets.relay import Relay
from unbroken.sockets.session import Session
from unbroken.telemetry.record import Outcome, Record, Rejection, new_request_id
from unbroken.transport.client import HandshakeRefusedError
from unbroken.transport.client_socket import ClientSocket
from unbroken.transport.dial import Dial
from unbroken.transport.driver import Carrier, Driver
from unbroken.transport.outlet import ClientOutlet, Outlet
from unbroken.transport.rejection import RejectedError
from unbroken.transport.upload import reserve
from unbroken.transport.upstream_socket import UpstreamSocket
from unbroken.transport.websocket import Close, offered_protocols, without_handshake
from unbroken.upstreams import outbound
from unbroken.upstreams.headers import caller_of
from unbroken.upstreams.outbound import Call, UpstreamError
from unbroken.upstreams.tables import RecentTable

if TYPE_CHECKING:
    from unbroken.server.proxy import Proxy

_REFUSED_FOR = 60.0
_QUICK_HANDSHAKE = 10.0  # a client that can use HTTP complains after 15 s
_LAST_WORD = 1.0  # for a client to answer our close frame
_NAMES_A_SESSION = ("session-id", "session_id", "thread-id")


class Sockets:
    def __init__(self, proxy: "Proxy") -> None:
        self._proxy = proxy
        self._open: dict[Relay | Session, _Visit] = {}
        self._moved: RecentTable[Hashable, float] = RecentTable()

    def close_revoked(self) -> None:
        for socket, visit in self._open.items():
            if visit.has_lost_its_token():
                socket.client.refuse(
                    RejectedError(Rejection.ACCESS_TOKEN, 401, "its access token was revoked")
                )

    def close_idle(self) -> None:
        for socket in self._open:
            if not socket.is_busy:
                socket.client.refuse(RejectedError(Rejection.SHUTDOWN, 503, "the proxy is shutting down"))

    async def serve(
        self,
        request: web.BaseRequest,
        admit: Admit,
        call: Call,
        outlet: ClientOutlet,
        record: Record,
        share: Share,
    ) -> None:
        visit = _Visit(self._proxy, request, admit, call, outlet, record, self._moved)
        try:
            upstream = await visit.shake_hands()
        except HandshakeRefusedError as refusal:
            record.outcome = Outcome.PROVIDER_ERROR
            refusal.headers["Content-Length"] = str(len(refusal.body))
            return await outlet.answer(refusal.status, refusal.headers, refusal.body)
        except UpstreamError as error:
            record.outcome = Outcome.FAILED
            return await outlet.complain(
                None, explain(Reason.SIDE_EFFECTS, error.failure, Phase.CONNECTING), {}
            )

        first, limits = call.route.upstreams[0], visit.limits
        record.status, record.upstream = 101, first.name
        try:
            client = await ClientSocket.accept(request, outlet, upstream, limits, share)
        except BaseException:
            if upstream:
                upstream.end(None)
            raise
        if upstream and not visit.has_turns:
            socket: Relay | Session = Relay(client, upstream, limits.client_timeout)
        else:
            socket = Session(client, Link(upstream, first) if upstream else None, visit)
        self._open[socket] = visit
        try:
            self.close_revoked()  # a reload may have come during the handshake
            await self._run(socket, visit, record)
        finally:
            del self._open[socket]
            if isinstance(socket, Relay) or socket.relayed_a_request:
                record.outcome, record.unprotected = record.outcome or Outcome.OK, Unprotected.RELAYED_SOCKET
        return None

    async def _run(self, socket: Relay | Session, visit: "_Visit", record: Record) -> None:
        client, close = socket.client, None
        if isinstance(socket, Session):
            close = await socket.run()
        elif not await socket.run() and not client.refusal.done():
            record.outcome = Outcome.FAILED
        if client.refusal.done():
            refusal = client.refusal.result()
            close = Close.of(refusal)
            if refusal.reason is not Rejection.SHUTDOWN:
                record.outcome, record.rejection = Outcome.REJECTED, refusal.reason
                visit.refuse_next_upgrade()
        await client.end(close, _LAST_WORD)


class _Visit:
    """One socket's upgrade request, which is admitted anew for each turn."""

    def __init__(
        self,
        proxy: "Proxy",
        request: web.BaseRequest,
        admit: Admit,
        call: Call,
        outlet: ClientOutlet,
        record: Record,
        moved: RecentTable[Hashable, float],
    ) -> None:
        self.client, self.bodies = proxy.services.client, proxy.services.bodies
        self._proxy, self._request, self._admit, self._outlet = proxy, request, admit, outlet
        self._upgrade = call
        self._protocols = offered_protocols(request)
        self._moved = moved
        self._caller, self._agent = record.caller, record.agent
        self._needs_token = not proxy.config.tokens or self._token_holder() is not None
        is_responses = is_socket_path(call.route.upstreams[0].base_path + call.path)
        self.has_turns = is_responses and not (call.frozen or call.platform_at(0))
        profile = agents.profile_for(agents.Request(call.headers, RESPONSES.name), proxy.services.session)
        self.moves_to_http = is_responses and profile.moves_to_http

    @property
    def limits(self) -> Limits:
        return self._proxy.config.limits

    def has_lost_its_token(self) -> bool:
        return bool(self._needs_token and self._proxy.config.tokens) and self._token_holder() is None

    async def shake_hands(self) -> UpstreamSocket | None:
        """None if the upstream is out for now, and the first turn is to wait for it."""
        if self.moves_to_http:
            return await self._shake_hands_or_send_to_http()
        try:
            return await self._open(Dial(expendable=False))
        except (UpstreamError, HandshakeRefusedError) as error:
            # Any other failure may be about WebSockets, and the client may know a way round it.
            if isinstance(error, HandshakeRefusedError) and not is_ours_to_mend(error, self._upgrade):
                raise
            failure = _failure_of(error)
            if self.has_turns and failure.transient and failure.never_started and not self._protocols:
                return None
            raise

    def refuse_next_upgrade(self) -> None:
        if self.moves_to_http:
            self._moved.put(self._session_key, self._proxy.services.loop.time() + _REFUSED_FOR)

    def new_record(self) -> Record:
        return Record(new_request_id(), time.time(), "WS", agent=self._agent)

    async def recorded(
        self, record: Record, outlet: Outlet, work: Callable[[Share], Awaitable[None]]
    ) -> None:
        await self._proxy.recorded(self._request, outlet, record, work)

    async def understand(self, body: bytes, record: Record, share: Share, repeatable: bool) -> Call:
        proxy, config = self._proxy, self._proxy.config
        admission = await self._admit(self._request, config, self._outlet, record)
        assert admission is not None
        self._upgrade = proxy.call_for(self._request, admission, record)
        proxy.check_accepting()
        reserve(len(body), len(body), config.limits, share)
        headers = outbound.without_request_identity(without_handshake(self._upgrade.headers))
        headers["Content-Type"] = "application/json"
        call = replace(self._upgrade, method="POST", headers=headers, body=body)
        call.over_socket, call.repeatable = True, repeatable
        await proxy.understand(call, config, record, share)
        if call.policy.seal is Seal.MESSAGE:  # the client would take the rest for its next turn's answer
            call.policy = replace(call.policy, seal=Seal.BLOCK)
        return call

    async def play(self, call: Call, outlet: Outlet, record: Record, carrier: Carrier) -> None:
        self._proxy.announce_start(call, record)
        await self._proxy.play(call, outlet, record, self._proxy.config, carrier)

    def driver_of(self, record: Record) -> Driver | None:
        return self._proxy.turns.get(record.id)

    async def open_link(self, dial: Dial) -> Link:
        return Link(await self._open(dial), self._upgrade.route.upstreams[0])

    def is_outdated(self, link: Link) -> bool:
        has_slept = link.opened_at < self._proxy.services.health.woke_at
        return has_slept or link.upstream != self._upgrade.route.upstreams[0]

    async def _open(self, dial: Dial) -> UpstreamSocket:
        built = outbound.build(self._upgrade, 0)
        return await UpstreamSocket.open(self.client, built, dial, self.limits, self._protocols)

    async def _shake_hands_or_send_to_http(self) -> UpstreamSocket:
        was_moved = self._proxy.services.loop.time() < self._moved.get(self._session_key, -math.inf)
        try:
            if self.has_turns and not was_moved:
                async with asyncio.timeout(_QUICK_HANDSHAKE):
                    return await self._open(Dial(expendable=False))
        except HandshakeRefusedError as refusal:
            if refusal.status == 401 and len(self._upgrade.route.upstreams) == 1:
                raise  # it renews its login, and asks for a socket again
        except (UpstreamError, TimeoutError):
            pass
        raise RejectedError(Rejection.WEBSOCKET, 426, "the WebSocket has met trouble; POST to this path")

    @property
    def _session_key(self) -> Hashable:
        call = self._upgrade
        names = tuple(map(call.headers.get, _NAMES_A_SESSION))
        return hash((call.route.label, self._caller, caller_of(call.headers, call.query), names))

    def _token_holder(self) -> str | None:
        query = self._request.raw_path.partition("?")[2]
        return guard.take_token(self._proxy.config, self._request.headers.copy(), query)[0]


def _failure_of(error: UpstreamError | HandshakeRefusedError) -> Failure:
    if isinstance(error, UpstreamError):
        return error.failure
    if error.status < 400:
        return Failure(Cause.MALFORMED)
    return judge_response(error.status, error.headers, error.body, time.time())
