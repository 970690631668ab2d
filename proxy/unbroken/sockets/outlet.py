"""Sends a turn's events to a client's WebSocket, one in each message."""

from collections.abc import Callable
from itertools import filterfalse

from unbroken.dialects.responses import socket as api
from unbroken.dialects.wires.sse import SseFramer
from unbroken.recovery.failures import BREAKS, Cause
from unbroken.telemetry.record import Record
from unbroken.transport.client_socket import ClientSocket
from unbroken.transport.outlet import Outlet
from unbroken.upstreams.headers import Headers


class SocketOutlet(Outlet):
    def __init__(self, client: ClientSocket, record: Record, overhear: Callable[[bytes], None]) -> None:
        self.ends_the_socket = False
        """Whether the client must see its socket close, since no message has told it all."""
        self._client = client
        self._record = record
        self._overhear = overhear
        self._framer = SseFramer()
        self._headers: Headers | None = None
        self._error = b""

    @property
    def hides_breaks(self) -> bool:
        return False

    def open(self, status: int, headers: Headers) -> None:
        self.status = self._record.status = status
        self._headers = headers

    def send(self, data: bytes) -> bool:
        if self.status != 200:
            self._error += data
            return True
        between_events = not self._framer.buffer
        if between_events and (delta := api.one_delta(data)):
            return self._client.write_text(delta[1])
        messages = (between_events and api.as_messages(data)) or self._messages_in(data)
        self._client.write_all(messages)
        for message in filterfalse(api.opens_a_delta, messages):
            self._overhear(message)
        return not self._client.lags

    def _messages_in(self, events: bytes) -> list[bytes]:
        """For events in any other form: ours, and a fallback's. Some of those end in `[DONE]`."""
        texts = (payload.strip() if payload else api.KEEPALIVE for _, payload, _ in self._framer.feed(events))
        return [text for text in texts if text != b"[DONE]"]

    async def drain(self) -> None:
        await self._client.drain()

    async def finish(self, success: bool = False) -> None:
        if self.status is None or self.status == 200:
            return
        if self._last_cause in BREAKS:
            self.ends_the_socket = True  # directly, there would have been no error to read
        else:
            self._client.write(api.wrapped(self.status, self._headers or {}, self._error))

    async def abort(self, reset: bool = True) -> None:
        self.ends_the_socket = self._last_cause is not Cause.IN_BAND

    @property
    def _last_cause(self) -> Cause | None:
        attempts = self._record.attempts
        return attempts[self._record.answering].cause if attempts else None
