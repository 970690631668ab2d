"""Generations whose end the store has not heard of. Until it has, a success is replayed from memory."""

import asyncio
from collections.abc import Callable

import msgspec

from unbroken.idempotency.copier import Copier
from unbroken.telemetry.logs import log

RETRY_EVERY = 1.0
LONGEST_KEPT = 1800.0
_OVERHEAD = 8192  # bytes that a generation takes beside its body
_CLOSING_RETRIES = 3


class _Unsaved(msgspec.Struct, eq=False):
    copier: Copier
    size: int
    forget: Callable[[], None]
    expiry: asyncio.Handle | None = None


class Backlog:
    """One task works it off, so an outage costs one call a second however much waits."""

    def __init__(self) -> None:
        self._by_key: dict[str, list[_Unsaved]] = {}
        self._size = 0
        self._task: asyncio.Task[None] | None = None

    def add(self, copier: Copier, size: int, room: int, forget: Callable[[], None]) -> None:
        """`forget` is called once it is saved or given up. The oldest are given up to stay within `room`."""
        while self._by_key and self._size + size + _OVERHEAD > room:
            self._drop(self._by_key[next(iter(self._by_key))][0])
        unsaved = _Unsaved(copier, size + _OVERHEAD, forget)
        unsaved.expiry = asyncio.get_running_loop().call_later(LONGEST_KEPT, self._drop, unsaved)
        self._by_key.setdefault(copier.key, []).append(unsaved)
        self._size += unsaved.size
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._keep_trying())

    async def save(self, key: str) -> bool:
        """Returns whether nothing waits under `key` now. In order, since each holds the key until it ends."""
        while waiting := self._by_key.get(key):
            oldest = waiting[0]
            if not await oldest.copier.conclude():
                return False
            self._drop(oldest)
        return True

    async def close(self) -> None:
        if self._task is not None:
            await asyncio.wait([self._task], timeout=_CLOSING_RETRIES * RETRY_EVERY)
            self._task.cancel()
        if lost := [unsaved for waiting in self._by_key.values() for unsaved in waiting]:
            log.warning("%d keyed responses could not be written to the journal", len(lost))
        for unsaved in lost:
            self._drop(unsaved)

    async def _keep_trying(self) -> None:
        while self._by_key:
            await asyncio.sleep(RETRY_EVERY)
            while self._by_key and await self.save(key := next(iter(self._by_key))):
                pass
            if self._by_key and key in self._by_key:  # one that the store refuses must not hold up the rest
                self._by_key[key] = self._by_key.pop(key)

    def _drop(self, unsaved: _Unsaved) -> None:
        waiting = self._by_key.get(unsaved.copier.key, [])
        if unsaved not in waiting:
            return
        waiting.remove(unsaved)
        if not waiting:
            del self._by_key[unsaved.copier.key]
        if unsaved.expiry is not None:
            unsaved.expiry.cancel()
        self._size -= unsaved.size
        unsaved.forget()
