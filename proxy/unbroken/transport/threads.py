"""Work on large bodies, off the event loop so that other streams keep flowing."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
LARGE = 1 << 19

# Each job makes copies of its body that no limit counts, and more threads would only share one interpreter.
_THREADS = ThreadPoolExecutor(2, "bodies")


async def in_a_thread(work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_THREADS, work)


async def in_a_thread_if_large(size: int, work: Callable[[], T]) -> T:
    return await in_a_thread(work) if size > LARGE else work()
