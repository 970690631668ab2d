from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from unbroken.config import Address
from unbroken.transport.listener import Handler, Listener


@asynccontextmanager
async def serving(handler: Handler, address: Address | None = None) -> AsyncIterator[str]:
    """Serve `handler`, by default on a free loopback port, and yield its URL."""
    listener = Listener(handler, patience=3600)
    await listener.open(address or Address(port=0), "--listen")
    try:
        yield listener.address.url
    finally:
        await listener.close()
