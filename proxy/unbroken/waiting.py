import asyncio
from collections.abc import Awaitable
from contextlib import suppress


async def wait_at_most(seconds: float | None, work: Awaitable[object]) -> None:
    """After that it is cancelled, which is no error."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await work
