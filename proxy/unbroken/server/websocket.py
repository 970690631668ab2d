"""WebSockets, which are relayed message by message and not protected."""

import asyncio
from contextlib import suppress

import aiohttp
from aiohttp import WSMsgType, web

from unbroken.config import Limits
from unbroken.recovery.explain import explain
from unbroken.recovery.failures import Phase, Reason
from unbroken.server.outlet import ClientOutlet
from unbroken.server.rejection import RejectedError
from unbroken.telemetry.record import Outcome, Record, Rejection
from unbroken.upstreams import outbound
from unbroken.upstreams.client import Client, HandshakeRefusedError, UpstreamError
from unbroken.upstreams.outbound import Call

Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


def wants_websocket(request: web.BaseRequest) -> bool:
    return request.headers.get("Upgrade", "").lower() == "websocket"


async def relay_websocket(
    request: web.BaseRequest, call: Call, outlet: ClientOutlet, record: Record, limits: Limits, client: Client
) -> None:
    if call.path.rstrip("/").endswith("/responses"):
        # Codex takes 426, and no other status, as the sign to use HTTP at once.
        raise RejectedError(
            Rejection.WEBSOCKET, 426, "Responses are protected over HTTP only; POST to this path"
        )
    if not web.WebSocketResponse().can_prepare(request):
        raise RejectedError(Rejection.BAD_REQUEST, 400, "the WebSocket handshake is not valid")

    offered = [p.strip() for p in ",".join(call.headers.getall("Sec-WebSocket-Protocol", ())).split(",") if p]
    for name in [name for name in call.headers if name.lower().startswith("sec-websocket-")]:
        call.headers.popall(name, None)
    try:
        upstream = await client.websocket(outbound.build(call, 0), offered, limits.event_size)
    except HandshakeRefusedError as refusal:
        record.outcome = Outcome.PROVIDER_ERROR
        refusal.headers["Content-Length"] = str(len(refusal.body))
        return await outlet.answer(refusal.status, refusal.headers, refusal.body)
    except UpstreamError as error:
        record.outcome = Outcome.FAILED
        return await outlet.complain(
            None, explain(Reason.SIDE_EFFECTS, error.failure, Phase.CONNECTING, 0), {}
        )

    downstream = outlet.response = web.WebSocketResponse(
        protocols=[upstream.protocol] if upstream.protocol else [],
        autoping=False,
        autoclose=False,
        compress=False,
        max_msg_size=limits.request_size,
    )
    downstream.headers.update(outlet.own_headers)
    record.status, record.upstream, record.outcome = 101, call.route.upstreams[0].name, Outcome.OK
    try:
        await downstream.prepare(request)
        if not await _relay(downstream, upstream):
            record.outcome = Outcome.FAILED
            if request.transport:
                request.transport.abort()  # a close frame would make a cut look orderly
    finally:
        await upstream.close(code=aiohttp.WSCloseCode.GOING_AWAY)
    return None


async def _relay(one: Socket, other: Socket) -> bool:
    """Returns whether it ended with a close frame, which both sides then get."""
    pumps = {asyncio.create_task(_pump(*pair)): pair for pair in ((one, other), (other, one))}
    try:
        [first, *_], _ = await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for pump in pumps:
            pump.cancel()
    await asyncio.wait(pumps)
    last = first.result()
    if last is None or last.type is not WSMsgType.CLOSE:
        return False
    for socket in reversed(pumps[first]):
        await socket.close(code=last.data or aiohttp.WSCloseCode.OK, message=(last.extra or "").encode())
    return True


async def _pump(source: Socket, target: Socket) -> aiohttp.WSMessage | None:
    """Returns the message that ended it."""
    with suppress(ConnectionError):
        while True:
            message = await source.receive()
            if message.type is WSMsgType.TEXT:
                await target.send_str(message.data)
            elif message.type in (WSMsgType.BINARY, WSMsgType.PING, WSMsgType.PONG):
                await target.send_frame(bytes(message.data), message.type)
            else:
                return message
    return None
