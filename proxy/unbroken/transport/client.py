"""The HTTP client, with every aiohttp default that would break a streaming proxy turned off."""

import asyncio
import errno
import os
import ssl
import time
import weakref
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from typing import Literal
from weakref import WeakSet

import aiohttp
from aiohttp.http import HttpProcessingError
from yarl import URL

from unbroken.recovery.failures import NAME_NOT_RESOLVED, OUT_OF_FILES, Cause, Failure, Verdict
from unbroken.recovery.policy import Timeouts
from unbroken.recovery.verdicts import refused_by_proxy
from unbroken.transport.addresses import Addresses, Fate
from unbroken.transport.answer import Answer
from unbroken.transport.connector import Connector
from unbroken.transport.credentials import Credentials
from unbroken.transport.dial import Dial, current_dial
from unbroken.transport.tunnel import TunnelRefusedError
from unbroken.upstreams.headers import Headers, end_to_end
from unbroken.upstreams.network import Network, ProxyError
from unbroken.upstreams.outbound import Outbound, UpstreamError

LONGEST_HEADER = 1 << 16
_MOST_HEADERS = 1024  # each gateway on the way may repeat those of the one before
_STALE_WITHIN = 1.0  # a pooled connection that its server has closed fails at once
_SEND_IN_PIECES = 1 << 20
_PIECE = 1 << 18


class HandshakeRefusedError(Exception):
    def __init__(self, status: int, headers: Headers, body: bytes) -> None:
        self.status, self.headers, self.body = status, headers, body


async def _name_failures(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """As a middleware, this also keeps aiohttp from sending a PUT or DELETE again on its own."""
    dial = current_dial.get()
    try:
        response = await send(request)
    except (aiohttp.ClientError, HttpProcessingError, OSError) as error:
        if not (dial.path_died or _timed_out(error)):
            dial.visit.fate = Fate.BROKEN
        raise UpstreamError(_failure(error, dial)) from None
    dial.answered()
    if "Sec-WebSocket-Key" in request.headers:
        await _note_handshake(response)
    return response


async def _note_handshake(response: aiohttp.ClientResponse) -> None:
    """aiohttp would hide its headers, follow a redirect, and drop a refusal's body."""
    headers = current_dial.get().handshake = end_to_end(response.headers)
    if response.status == 101:
        return
    async with response:
        try:
            body = await response.content.readexactly(_SEND_IN_PIECES)
        except asyncio.IncompleteReadError as shorter:
            body = shorter.partial
    raise HandshakeRefusedError(response.status, headers, body)


def _timed_out(error: Exception) -> bool:
    return isinstance(error, TimeoutError) or getattr(error, "errno", None) == errno.ETIMEDOUT


def _failure(error: Exception, dial: Dial) -> Failure:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return Failure(Cause.TLS, Verdict.PERMANENT, message=str(error.certificate_error))
    if isinstance(error, aiohttp.ClientSSLError):
        return Failure(Cause.TLS)
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        return Failure(Cause.CONNECT, code=OUT_OF_FILES)
    if isinstance(error, aiohttp.ClientHttpProxyError | TunnelRefusedError):
        return refused_by_proxy(error.status)
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return Failure(Cause.CONNECT, code=NAME_NOT_RESOLVED)
    if dial.transport is None:
        return Failure(Cause.CONNECT, code=type(error).__name__)
    if isinstance(error, aiohttp.ClientResponseError | HttpProcessingError):
        return Failure(Cause.MALFORMED)
    if dial.reused and asyncio.get_running_loop().time() - dial.connected_at < _STALE_WITHIN:
        return Failure(Cause.STALE_CONNECTION)
    closed_by_peer = isinstance(error, aiohttp.ServerDisconnectedError) and not dial.path_died
    return Failure(Cause.FIN if closed_by_peer else Cause.RESET)


@cache
def _connecting_within(seconds: float | None) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(connect=seconds)


def _session(connector: Connector) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=connector,
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(total=None),
        auto_decompress=False,
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        max_line_size=LONGEST_HEADER,
        max_field_size=LONGEST_HEADER,
        max_headers=_MOST_HEADERS,
        middlewares=(_name_failures,),
    )


class Client:
    def __init__(self, network: Network | None = None) -> None:
        self._network = network or Network(os.environ)
        self._addresses = Addresses(time.monotonic)
        self._pool = Connector(self._addresses, pooled=True)
        self._pooled = _session(self._pool)
        self._fresh = _session(Connector(self._addresses, pooled=False))
        self._credentials = Credentials()

    async def close(self) -> None:
        await self._pooled.close()
        await self._fresh.close()

    def distrust_pool(self) -> None:
        """No connection that exists now is used for another request."""
        self._pool.distrusted = WeakSet(self._pool.used)

    @asynccontextmanager
    async def send(self, outbound: Outbound, dial: Dial, fresh: bool) -> AsyncIterator[Answer]:
        """Raises `UpstreamError`. Leaving the block before the body's end closes the connection at once."""
        current_dial.set(weakref.proxy(dial))
        await self._credentials.authorise(outbound)
        body: bytes | AsyncIterator[bytes | memoryview] = outbound.body
        if outbound.rest or len(outbound.body) > _SEND_IN_PIECES:
            body = _pieces(outbound)
            if length := outbound.rest.whole_length if outbound.rest else len(outbound.body):
                outbound.headers["Content-Length"] = str(length)
        fresh |= outbound.rest is not None  # it could not be sent again after a stale connection
        proxy, tls = self._way_to(outbound)
        response = answer = None
        try:
            response = await (self._fresh if fresh else self._pooled).request(
                outbound.method,
                outbound.url,
                headers=outbound.headers,
                data=body or None,
                allow_redirects=False,
                timeout=_connecting_within(dial.limit(outbound.upstream.timeouts)),
                proxy=proxy,
                ssl=tls,
            )
            self._addresses.answered(dial.visit.address, dial.earlier)
            yield (answer := Answer(response, dial.pausable))
        finally:
            whole = response is not None and response.content.is_eof()
            if whole:
                dial.visit.fate = Fate.ANSWERED
            elif answer is not None and answer.ended_by_peer:
                dial.visit.fate = Fate.BROKEN
            dial.hang_up(keep_connection=whole)
            if response is not None:
                (response.release if whole else response.close)()

    async def websocket(
        self, outbound: Outbound, dial: Dial, protocols: list[str], compress: bool, limit: int
    ) -> "aiohttp.ClientWebSocketResponse[Literal[False]]":
        """Raises `UpstreamError` or `HandshakeRefusedError`."""
        current_dial.set(weakref.proxy(dial))
        await self._credentials.authorise(outbound)
        proxy, tls = self._way_to(outbound)
        try:
            async with _handshake_limits(outbound.upstream.timeouts, dial):
                opened = await self._fresh.ws_connect(
                    outbound.url,
                    headers=outbound.headers,
                    protocols=protocols,
                    autoping=False,
                    autoclose=False,
                    decode_text=False,
                    compress=zlib.MAX_WBITS * compress,
                    max_msg_size=limit,
                    proxy=proxy,
                    ssl=tls,
                )
        except TimeoutError:
            raise UpstreamError(Failure(Cause.SILENCE if dial.transport else Cause.CONNECT)) from None
        except aiohttp.ClientError:
            raise UpstreamError(Failure(Cause.MALFORMED)) from None
        self._addresses.answered(dial.visit.address, dial.earlier)
        return opened

    def _way_to(self, outbound: Outbound) -> tuple[URL | None, ssl.SSLContext | bool]:
        try:
            proxy = self._network.proxy_for(outbound.url, outbound.headers)
            secure = "https" in (outbound.url.scheme, proxy and proxy.scheme)
            return proxy, self._network.tls(outbound.upstream.ca_file) if secure else True
        except ProxyError as error:
            failure = Failure(Cause.CONNECT, Verdict.PERMANENT, code="UnusableProxy", message=str(error))
        except OSError:
            failure = Failure(Cause.TLS, Verdict.PERMANENT, code="UnreadableCaFile")
        raise UpstreamError(failure)


@asynccontextmanager
async def _handshake_limits(timeouts: Timeouts, dial: Dial) -> AsyncIterator[None]:
    """aiohttp takes no limit on connecting for a WebSocket."""
    loop = asyncio.get_running_loop()
    async with asyncio.timeout(timeouts.silence) as limit:

        def end_if_unconnected() -> None:
            if dial.transport is None and not limit.expired():
                limit.reschedule(loop.time())

        seconds = dial.limit(timeouts)
        timer = loop.call_later(seconds, end_if_unconnected) if seconds else None
        try:
            yield
        finally:
            if timer:
                timer.cancel()


async def _pieces(outbound: Outbound) -> AsyncIterator[bytes | memoryview]:
    """aiohttp would copy a whole body, even one in a `BytesIO`."""
    for start in range(0, len(outbound.body), _PIECE):
        yield memoryview(outbound.body)[start : start + _PIECE]
    if outbound.rest:
        async for chunk in outbound.rest.chunks:
            yield chunk
