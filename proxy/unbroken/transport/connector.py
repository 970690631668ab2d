"""Gives each request a connection: at which address, through which proxy, and whether from the pool."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import aiohttp
from aiohttp.abc import ResolveResult
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection

from unbroken.transport.addresses import Addresses
from unbroken.transport.dial import current_dial
from unbroken.transport.tunnel import through_socks
from unbroken.upstreams.network import SOCKS


def _address(connection: Connection) -> str | None:
    peer = connection.transport.get_extra_info("peername") if connection.transport else None
    return peer[0] if peer else None


def _on_tcp_connected(new_protocol: Callable[[], ResponseHandler]) -> ResponseHandler:
    current_dial.get().visit.is_shaking_hands = True
    return new_protocol()


class Connector(aiohttp.TCPConnector):
    def __init__(self, addresses: Addresses, pooled: bool) -> None:
        super().__init__(limit=0, force_close=not pooled)
        self.distrusted: WeakSet[object] = WeakSet()
        self.used: WeakSet[object] = WeakSet()
        self._addresses = addresses
        self._tunnels: WeakKeyDictionary[object, asyncio.Transport] = WeakKeyDictionary()
        self._factory = partial(_on_tcp_connected, self._factory)

    async def connect(self, req: aiohttp.ClientRequest, traces: Any, timeout: Any) -> Connection:  # noqa: ASYNC109
        dial = current_dial.get()
        while True:
            connection = await super().connect(req, traces, timeout)
            address, reused = _address(connection), connection.protocol in self.used
            unwanted = connection.protocol in self.distrusted or self._addresses.avoids(address, dial.earlier)
            if not (reused and unwanted):
                break
            connection.close()
        if req.proxy and req.proxy.scheme in SOCKS:
            req.proxy = None  # or aiohttp would write the request as for an HTTP proxy, password included
            req.headers.popall("Proxy-Authorization", None)
        dial.connected(connection.transport, address, reused)
        self.used.add(connection.protocol)
        # Paused TLS reads ahead, and drops what it has not decrypted when the connection ends. So only the
        # layer on the socket is ever paused, and that may hold nothing.
        dial.pausable = self._tunnels.get(connection.protocol, connection.transport)
        if limit_ciphertext := getattr(dial.pausable, "set_read_buffer_limits", None):
            limit_ciphertext(1, 0)
        return connection

    async def _resolve_host(self, *args: Any, **kwargs: Any) -> list[ResolveResult]:
        """A resolver of our own would sit behind aiohttp's cache, which is shared and rotates its entries."""
        hosts, dial = await super()._resolve_host(*args, **kwargs), current_dial.get()
        doubts = self._addresses.doubts([host["host"] for host in hosts], dial.earlier)
        hosts = sorted(hosts, key=lambda host: doubts[host["host"]])
        dial.visit.address = hosts[0]["host"] if hosts else None  # to blame, should TLS get no answer
        return hosts

    async def _create_connection(self, req: aiohttp.ClientRequest, traces: Any, timeout: Any) -> Any:  # noqa: ASYNC109
        if not (req.proxy and req.proxy.scheme in SOCKS):
            return await super()._create_connection(req, traces, timeout)
        context = self._get_ssl_context(req)
        _, protocol = await self._wrap_existing_connection(
            self._factory,
            sock=await through_socks(req.proxy, req.url),
            ssl=context,
            server_hostname=context and req.host.rstrip("."),
            req=req,
            timeout=timeout,
        )
        return protocol

    async def _start_tls_connection(self, *args: Any, **kwargs: Any) -> Any:
        """aiohttp has no public way to the tunnel."""
        transport, protocol = await super()._start_tls_connection(*args, **kwargs)
        self._tunnels[protocol] = args[0]
        return transport, protocol
