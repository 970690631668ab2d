import aiohttp
import pytest
from aiohttp import WSMsgType, web

from tests.support.rig import until
from unbroken.faults.provider import Act


async def test_an_upgrade_on_a_responses_path_gets_426(start):
    rig = await start(Act())
    with pytest.raises(aiohttp.WSServerHandshakeError) as refused:
        await rig.session.ws_connect(f"{rig.url}/v1/responses")
    assert (refused.value.status, rig.requests) == (426, [0])


@pytest.fixture
async def echo(start):
    seen = {}

    async def handler(request):
        socket = web.WebSocketResponse(protocols=["realtime"], autoping=False, max_msg_size=0)
        await socket.prepare(request)
        seen.update(target=request.raw_path, key=request.headers.get("Authorization"))
        while (message := await socket.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY, WSMsgType.PING):
            if message.data == "close":
                await socket.close(code=4001, message=b"bye")
            elif message.data == "cut":
                request.transport.abort()
            elif message.type is WSMsgType.PING:
                await socket.pong(message.data)
            else:
                await (socket.send_str if message.type is WSMsgType.TEXT else socket.send_bytes)(message.data)
        seen["closed"] = message.data
        return socket

    rig = await start(handler)
    options = {
        "protocols": ["other", "realtime"],
        "headers": {"Authorization": "Bearer k"},
        "autoping": False,
        "max_msg_size": 0,
    }
    async with rig.session.ws_connect(f"{rig.url}/v1/realtime?model=m", **options) as socket:
        yield socket, seen


async def test_other_websockets_are_relayed_untouched(echo):
    socket, seen = echo
    await socket.send_str("héllo")
    await socket.send_bytes(b"\0" * 5_000_000)
    await socket.ping(b"there?")
    await socket.send_str("close")
    messages = [await socket.receive() for _ in range(4)]
    assert [message.data for message in messages] == ["héllo", b"\0" * 5_000_000, b"there?", 4001]
    assert (messages[-1].extra, socket.protocol) == ("bye", "realtime")
    assert (seen["target"], seen["key"]) == ("/v1/realtime?model=m", "Bearer k")


async def test_the_clients_close_code_reaches_the_upstream(echo):
    socket, seen = echo
    await socket.close(code=4002)
    await until(lambda: "closed" in seen)
    assert seen["closed"] == 4002


async def test_a_cut_websocket_stays_a_cut(echo):
    socket, _ = echo
    await socket.send_str("cut")
    assert (await socket.receive()).type is not WSMsgType.CLOSE


@pytest.mark.parametrize("status", [302, 401])
async def test_a_refused_handshake_passes_and_is_not_followed(start, status):
    rig = await start(Act(status=status, body=b"no", headers={"Location": "/elsewhere"}))
    handshake = {
        "Connection": "Upgrade",
        "Upgrade": "websocket",
        "Sec-WebSocket-Version": "13",
        "Sec-WebSocket-Key": "A" * 22 + "==",
    }
    result = await rig.send("GET", "/v1/realtime", headers=handshake)
    assert (result.status, result.body, rig.requests) == (status, b"no", [1])
