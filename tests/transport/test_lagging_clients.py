"""A client that reads more slowly than the provider writes still gets every byte, and the right ending."""

import asyncio
import ssl
from contextlib import suppress

import pytest
import trustme

from tests.support.lagging import lagging
from tests.support.rig import ANSWER, until
from unbroken.faults.provider import Act, Fault
from unbroken.faults.scripts import APIS, Piece, Reply

MORE_THAN_SOCKETS_HOLD = 12 << 20
LONG = "x" * MORE_THAN_SOCKETS_HOLD


def cut_behind(reply, part):
    """An overload in the same write as all of `part`, so that the attempt ends while the client is behind."""
    pieces = APIS["chat"].pieces(reply)
    delivered = b"".join(piece.data for piece in pieces if piece.part in ("opening", part))
    overload = b'data: {"error":{"message":"Overloaded","type":"server_error"}}\n\n'
    return Act(pieces=[Piece(part, delivered + overload)], fault=Fault("stall", 1))


async def test_one_event_may_take_longer_to_read_than_client_timeout(start):
    reply = Reply(text=LONG)
    rig = await start(Act(reply, pace=0.1), top={"limits": {"client_timeout": "2s"}})
    async with lagging(rig) as client:
        assert (await client.rest(pause=0.02)).says(reply)


async def test_a_retry_reaches_a_client_that_is_still_behind(start):
    rig = await start(cut_behind(Reply(LONG), "thinking"), Act(ANSWER, pace=0.01))
    async with lagging(rig) as client:
        await until(lambda: rig.requests == [2])
        await rig.provider.received[1].ended.wait()
        assert (await client.rest()).says(ANSWER)


async def test_a_loud_failure_reaches_a_client_that_is_still_behind(start):
    rig = await start(cut_behind(Reply(text=LONG), "text"))
    async with lagging(rig) as client:
        await until(lambda: any(turn.record.reason for turn in rig.proxy.turns.values()) or rig.records)
        result = await client.rest()
    assert (result.loud, len(result.heard.text)) == (True, len(LONG))


async def hang_up(writer):
    """As most servers do it: without waiting for TLS's closing message to be answered."""
    writer.close()
    await asyncio.sleep(0.05)
    writer.transport.abort()


async def tunnel(reader, writer):
    """An HTTP proxy's CONNECT, to a loopback port."""

    async def copy(source, target):
        with suppress(OSError):
            while data := await source.read(1 << 16):
                target.write(data)
        await hang_up(target)

    port = int((await reader.readuntil(b"\r\n\r\n")).split()[1].rpartition(b":")[2])
    far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
    await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))


@pytest.mark.parametrize("via", [None, "http", "https"])
async def test_a_tls_upstream_that_closes_while_the_client_is_behind_loses_nothing(
    start, tmp_path, monkeypatch, via
):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    hop = await asyncio.start_server(tunnel, "127.0.0.1", ssl=context if via == "https" else None)
    if via:
        monkeypatch.setenv("HTTPS_PROXY", f"{via}://127.0.0.1:{hop.sockets[0].getsockname()[1]}")
    connections = asyncio.Queue()
    server = await asyncio.start_server(lambda *pair: connections.put_nowait(pair), "127.0.0.1", ssl=context)
    url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    rig = await start(url, top={"ca_file": str(tmp_path / "ca.pem")})
    piece = b"x" * (1 << 14)
    chunk = b"%x\r\n%b\r\n" % (len(piece), piece)

    async with lagging(rig, b"DELETE /test/file HTTP/1.0\r\n\r\n") as client:
        reader, writer = await connections.get()
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        [turn], sent = rig.proxy.turns.values(), 0
        while not turn._draining:
            writer.write(chunk)
            sent += len(piece)
            await until(lambda sent=sent: turn.record.attempts[0].bytes == sent)
        for _ in range(3):  # one for each layer that could read ahead
            writer.write(chunk)
            sent += len(piece)
            await asyncio.sleep(0.05)
        writer.write(b"0\r\n\r\n")
        await hang_up(writer)
        await asyncio.sleep(0.3)
        result = await client.rest()
    server.close()
    hop.close()
    assert (len(result.body), result.aborted) == (sent, False)
