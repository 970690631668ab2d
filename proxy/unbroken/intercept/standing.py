"""Whether we can stand in for a host. Where we cannot, its connections are tunnelled and the user is told."""

import asyncio
import ssl
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from yarl import URL

from unbroken import folders
from unbroken.intercept.hello import Hello
from unbroken.intercept.ways import Ways
from unbroken.launch.authority import Certificates
from unbroken.transport.obstacles import obstacle_at

_CLIENT_WAITS = 2.0  # OpenAI's and Anthropic's SDKs allow 5 s for connecting
_PROBE_LASTS = 30.0


class Standing:
    def __init__(self, ways: Ways, tell: Callable[[str], None]) -> None:
        self._ways, self._tell = ways, tell
        self._probes: dict[URL, asyncio.Task[str | None]] = {}

    async def allows(self, origin: URL, hello: Hello) -> bool:
        """The host is verified before its client is answered, so our mistake can only cost protection."""
        if hello.speaks_http1:
            obstacle = None if origin in self._ways.verified else await self._obstacle(origin)
        else:
            obstacle = "a program offers it only HTTP/2; set that program to HTTP/1.1"
        if obstacle:
            self._tell(f"{origin.host} is not protected: {obstacle}")
        return not obstacle

    async def _obstacle(self, origin: URL) -> str | None:
        if origin not in self._probes:
            self._probes[origin] = asyncio.create_task(self._probe(origin))
        done, _ = await asyncio.wait([self._probes[origin]], timeout=_CLIENT_WAITS)
        return done.pop().result() if done else None

    async def _probe(self, origin: URL) -> str | None:
        """A host that cannot be reached is no obstacle: that is an outage, which a turn waits out."""
        try:
            with suppress(OSError):
                async with asyncio.timeout(_PROBE_LASTS):
                    obstacle = await obstacle_at(self._ways.network, origin, self._ways.ca_file(origin))
                if not obstacle:
                    self._ways.verified.add(origin)
                return obstacle
            return None
        finally:
            del self._probes[origin]


def server_context(certificates: Certificates) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    # `ssl` reads a key only from a path. The file is encrypted, and its passphrase never leaves memory.
    with tempfile.TemporaryDirectory(dir=folders.temporary()) as folder:
        (path := Path(folder, "leaf.pem")).write_bytes(certificates.leaf + certificates.key)
        context.load_cert_chain(path, password=certificates.passphrase)
    return context
