"""A provider and clients that cost next to nothing, so that the proxy between them is what is measured."""

import asyncio
import re
import ssl
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import asynccontextmanager

import trustme

from benchmarks.workloads import TOKEN
from unbroken.faults.scripts import APIS

_TOKEN = TOKEN.encode()
_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


class Source:
    """Streams one script to every request, an event to a write, with the streams evenly out of step."""

    def __init__(self):
        self.sent = 0
        self.connections = set()
        self.urls, self.ca_file = {}, None
        self._due = defaultdict(list)
        self._loop = asyncio.get_running_loop()
        self._started = 0

    @asynccontextmanager
    async def listening(self):
        """On two ports. `urls` has them by whether they speak TLS."""
        authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert("localhost", "127.0.0.1").configure_cert(context)
        for scheme, tls in (("http", None), ("https", context)):
            server = await self._loop.create_server(
                lambda: SourceConnection(self), "127.0.0.1", 0, backlog=8192, ssl=tls
            )
            self.urls[bool(tls)] = f"{scheme}://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        with tempfile.NamedTemporaryFile(suffix=".pem") as file:
            authority.cert_pem.write_to_path(file.name)
            self.ca_file = file.name
            yield self

    def script(self, api, reply, interval):
        """`interval` is the seconds between a stream's events.

        At 0, all leave at once; but if there is thinking, what follows its first token comes 2 ms later.
        """
        pieces = APIS[api].pieces(reply)
        self._at_once = next(
            (n + 1 for n, piece in enumerate(pieces) if piece.part == "thinking"), len(pieces)
        )
        self._writes = [b"%x\r\n%b\r\n" % (len(piece.data), piece.data) for piece in pieces]
        self._writes[0] = _HEAD + self._writes[0]
        self._writes[-1] += b"0\r\n\r\n"
        self._interval = round(interval * 1000)

    async def hang_up(self):
        """So that no measurement finds connections that the one before it has left in a pool."""
        for transport in list(self.connections):
            transport.close()
        await asyncio.sleep(0.2)

    def begin(self, transport):
        if not self._interval:
            transport.write(b"".join(self._writes[: self._at_once]))
            if rest := self._writes[self._at_once :]:
                self._loop.call_later(0.002, transport.write, b"".join(rest))
            return
        self._started += 1
        offset = 1 + self._started * 7919 % self._interval
        self._schedule(int(self._loop.time() * 1000) + offset, transport, iter(self._writes))

    def _schedule(self, millisecond, transport, writes):
        if millisecond not in self._due:
            self._loop.call_at(millisecond / 1000, self._tick, millisecond)
        self._due[millisecond].append((transport, writes))

    def _tick(self, millisecond):
        for transport, writes in self._due.pop(millisecond):
            if not transport.is_closing() and (data := next(writes, None)):
                transport.write(data)
                self.sent += 1
                self._schedule(millisecond + self._interval, transport, writes)


class SourceConnection(asyncio.Protocol):
    def __init__(self, source):
        self._source, self._head, self._missing = source, b"", None

    def connection_made(self, transport):
        self._transport = transport
        self._source.connections.add(transport)

    def connection_lost(self, error):
        self._source.connections.discard(self._transport)

    def data_received(self, data):
        if self._missing is None:
            self._head += data
            head, found, data = self._head.partition(b"\r\n\r\n")
            if not found:
                return
            length = re.search(rb"(?i)content-length: *(\d+)", head)
            self._head, self._missing = b"", int(length[1]) if length else 0
        self._missing -= len(data)
        if self._missing <= 0:
            self._missing = None
            self._source.begin(self._transport)


class Client(asyncio.Protocol):
    @classmethod
    async def connect(cls, port):
        _, client = await asyncio.get_running_loop().create_connection(cls, "127.0.0.1", port)
        return client

    def connection_made(self, transport):
        self.transport = transport
        self.arrivals = None
        """Set it to a list, to learn when each read came."""

    def ask(self, request):
        """Returns a future for the end of the response."""
        self.done = asyncio.get_running_loop().create_future()
        self.tokens, self.first_token, self._tail, self._asked = 0, None, b"", time.perf_counter()
        self.called = False
        self.transport.write(request)
        return self.done

    def data_received(self, data):
        if not self._tail and not data.startswith(b"HTTP/1.1 200"):
            self.done.set_exception(RuntimeError(data[:600].decode(errors="replace")))
        if self.arrivals is not None:
            self.arrivals.append(time.perf_counter())
        self.tokens += (self._tail[-3:] + data).count(_TOKEN)
        self.called = self.called or b"read0" in data
        if self.tokens and self.first_token is None:
            self.first_token = time.perf_counter() - self._asked
        self._tail = (self._tail + data[-7:])[-7:]
        if self._tail == b"\r\n0\r\n\r\n" and not self.done.done():
            self.done.set_result(None)

    def connection_lost(self, error):
        if not self.done.done():
            self.done.set_exception(ConnectionError("the stream was cut"))


async def open_streams(port, request, count):
    clients = []
    for _ in range(count):
        clients.append(await Client.connect(port))
        clients[-1].ask(request)
    return clients


def close(clients):
    for client in clients:
        client.done.cancel()
        client.transport.close()


async def first_event(port, request, seconds=3.0):
    """The median time from sending a request to its first token, on a warm connection."""
    client, times, deadline = await Client.connect(port), [], time.monotonic() + seconds
    while len(times) < 9 or (len(times) < 1000 and time.monotonic() < deadline):
        await client.ask(request)
        times.append(client.first_token)
        await asyncio.sleep(0.002)  # lets the last request's bookkeeping finish
    close([client])
    return statistics.median(times[2:])
