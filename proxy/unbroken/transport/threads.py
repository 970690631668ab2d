import asyncio
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
LARGE = 1 << 19


async def in_a_thread_if_large(size: int, work: Callable[[], T]) -> T:
    """So that other streams keep flowing while a large body is worked on."""
    return await asyncio.to_thread(work) if size > LARGE else work()
