"""A provider and clients that cost next to nothing, so that the proxy between them is what is measured."""

import asyncio
import json
import re
import statistics
import time
from collections import defaultdict

from unbroken.faults.scripts import APIS, Reply

TOKEN = b" tok"
_CODE = 'def handler(event):\n    return {"status": 200, "items": [item["id"] for item in event.rows]}\n'
_PROSE = "The tests pass now, but the handler still assumes that every row has an id, so I will check that. "
_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
_FUNCTION = {"name": "read", "description": "Reads a file.", "parameters": _SCHEMA}
TOOLS = {
    "chat": {"type": "function", "function": _FUNCTION},
    "responses": {"type": "function", **_FUNCTION},
    "anthropic": {"name": "read", "description": "Reads a file.", "input_schema": _SCHEMA},
    "gemini": {"functionDeclarations": [_FUNCTION]},
}


def request_bytes(api, size, path=None, model="scripted"):
    """A whole HTTP request with a conversation of about `size` bytes: prose, and code with its escapes."""
    turn = _PROSE * 6 + _CODE * 4
    texts = [(("user", "assistant")[n % 2], turn) for n in range(max(size // (len(turn) + 60), 1) | 1)]
    if api == "gemini":
        fields = {
            "contents": [
                {"role": role.replace("assistant", "model"), "parts": [{"text": t}]} for role, t in texts
            ]
        }
    else:
        messages = [{"role": role, "content": text} for role, text in texts]
        fields = {"model": model, "input" if api == "responses" else "messages": messages}
    body = json.dumps(APIS[api].request | fields | {"tools": [TOOLS[api]]}).encode()
    head = f"POST {path or APIS[api].path} HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer sk-fake\r\n"
    return f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


class Source:
    """Streams one script to every request, an event to a write, with the streams evenly out of step."""

    def __init__(self):
        self.sent = 0
        self._due = defaultdict(list)
        self._loop = asyncio.get_running_loop()
        self._started = 0

    def script(self, api, events, interval):
        """`interval` is the seconds between a stream's events; at 0, all leave at once."""
        # LiteLLM takes a hundred equal deltas for a model that is stuck.
        pieces = APIS[api].pieces(Reply(text="".join(f"{TOKEN.decode()}{n % 10}" for n in range(events))))
        head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
        self._writes = [b"%x\r\n%b\r\n" % (len(piece.data), piece.data) for piece in pieces]
        self._writes[0] = head + self._writes[0]
        self._writes[-1] += b"0\r\n\r\n"
        self._interval = round(interval * 1000)

    def begin(self, transport):
        if not self._interval:
            transport.write(b"".join(self._writes))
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
        self.transport.write(request)
        return self.done

    def data_received(self, data):
        if not self._tail and not data.startswith(b"HTTP/1.1 200"):
            self.done.set_exception(RuntimeError(data[:600].decode(errors="replace")))
        if self.arrivals is not None:
            self.arrivals.append(time.perf_counter())
        self.tokens += (self._tail[-3:] + data).count(TOKEN)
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
