"""Requests with an `Idempotency-Key`: one generation for each key, which outlives its client."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress

import msgspec

from unbroken.config import Config
from unbroken.idempotency.copier import KEEP_RUNNING, Copier
from unbroken.idempotency.delivery import Local, Source, Stored, deliver, gone
from unbroken.idempotency.generation import Generation
from unbroken.idempotency.key import KEY, Key, refusal
from unbroken.journal.recorder import Journal
from unbroken.journal.store import Response, State, StoreError
from unbroken.recovery.memory import Pool
from unbroken.telemetry.logs import log
from unbroken.telemetry.record import Record
from unbroken.transport.outlet import Outlet

Play = Callable[[Outlet], Awaitable[None]]

RETRY_EVERY = 1.0
MOST_UNSAVED = 1000
_RETRIES = 1800
_CLOSING_RETRIES = 3


class _Claim(msgspec.Struct):
    """This process's bid for a key. Requests that come meanwhile wait for how it is settled."""

    generation: Generation
    settled: asyncio.Event = msgspec.field(default_factory=asyncio.Event)
    lost_to: Response | None = None


class KeyedRequests:
    def __init__(self, journal: Journal, complete: Callable[[str], bool]) -> None:
        """`complete` says whether a request's stream would pass for a whole answer by now."""
        self.pool = Pool()
        self._journal = journal
        self._complete = complete
        self._claims: dict[str, _Claim] = {}
        self._unsaved: dict[asyncio.Task[None], Copier] = {}

    async def answer(self, key: Key, outlet: Outlet, record: Record, config: Config, play: Play) -> None:
        claim = self._claims.get(key.name)
        if claim and claim.generation.resumable:
            return await self._follow(claim, key, outlet, record)
        if key.resumes:
            return await self._resume_stored(key, outlet, record)

        loop = asyncio.get_running_loop()
        started = loop.time()
        generation = Generation(
            record, key.fingerprint, config.limits, self.pool, lambda: self._complete(record.id)
        )
        claim = self._claims[key.name] = _Claim(generation)
        task = asyncio.create_task(self._generate(claim, key, config.journal.resume or 0, play))
        generation.cancel = task.cancel
        try:
            return await self._follow(claim, key, outlet, record)
        finally:
            # The handler outstays its client, so the request stays active, and keeps its body for a retry.
            if not task.done():
                record.detached = round(loop.time() - started, 3)
            await task

    async def close(self) -> None:
        for claim in self._claims.values():
            claim.generation.cancel()
        if self._unsaved:
            await asyncio.wait(self._unsaved, timeout=_CLOSING_RETRIES * RETRY_EVERY)
        if lost := sum(task.cancel() for task in self._unsaved):
            log.warning("%d keyed responses could not be written to the journal", lost)

    async def _follow(self, claim: _Claim, key: Key, outlet: Outlet, record: Record) -> None:
        generation = claim.generation
        with closing(Local(generation, key.offset, own=generation.id == record.id)) as local:
            await claim.settled.wait()
            source = Stored(self._journal, claim.lost_to) if claim.lost_to else local
            await _send(claim.lost_to or generation.so_far(), source, key, outlet, record)

    async def _resume_stored(self, key: Key, outlet: Outlet, record: Record) -> None:
        try:
            holder = await self._journal.ask(lambda store: store.holder(key.name))
        except StoreError:
            raise refusal(
                503, "the journal cannot be read just now; try again", {"Retry-After": "1"}
            ) from None
        if holder is None:
            raise gone()
        await _send(holder, Stored(self._journal, holder), key, outlet, record)

    async def _generate(self, claim: _Claim, key: Key, keep: float, play: Play) -> None:
        generation = claim.generation
        copier, saved = Copier(self._journal, key.name, generation, keep), True
        try:
            await self._conclude_earlier(copier)
            with suppress(StoreError):  # then the key holds in this process, until a copy gets through
                holder = await self._journal.ask(
                    lambda s: s.claim(key.name, generation.so_far(), KEEP_RUNNING)
                )
                claim.lost_to = holder if holder.id != generation.id else None
            claim.settled.set()
            if claim.lost_to is None:
                copying = asyncio.create_task(copier.keep_up())
                try:
                    await play(generation)
                finally:
                    copying.cancel()
                    saved = False  # in case the wait is cancelled
                    saved = await self._conclude(copier)
        finally:
            claim.settled.set()
            generation.release()
            if saved:
                self._forget(claim, key)
            else:
                self._save_later(claim, key, copier)

    async def _conclude(self, copier: Copier) -> bool:
        return await self._conclude_earlier(copier) and await copier.conclude()

    async def _conclude_earlier(self, copier: Copier) -> bool:
        """A generation holds its key until the store hears that it failed."""
        oldest = next((other for other in self._unsaved.values() if other.key == copier.key), copier)
        return oldest is copier or await oldest.conclude()

    def _save_later(self, claim: _Claim, key: Key, copier: Copier) -> None:
        """Until the store is back, a success is replayed from memory."""

        async def retry() -> None:
            for _ in range(_RETRIES):
                await asyncio.sleep(RETRY_EVERY)
                if await self._conclude(copier):
                    return

        def done(task: asyncio.Task[None]) -> None:
            self._unsaved.pop(task, None)
            self._forget(claim, key)

        if claim.generation.ended().state is not State.SUCCEEDED:
            self._free(claim, key)
        if len(self._unsaved) >= MOST_UNSAVED:
            oldest = next(iter(self._unsaved))
            del self._unsaved[oldest]
            oldest.cancel()
        task = asyncio.create_task(retry())
        task.add_done_callback(done)
        self._unsaved[task] = copier

    def _free(self, claim: _Claim, key: Key) -> None:
        if self._claims.get(key.name) is claim:
            del self._claims[key.name]

    def _forget(self, claim: _Claim, key: Key) -> None:
        self._free(claim, key)
        claim.generation.discard()


async def _send(holder: Response, source: Source, key: Key, outlet: Outlet, record: Record) -> None:
    if holder.fingerprint != key.fingerprint:
        raise refusal(422, f"this {KEY} was used for another request; use a new key for a new body or URL")
    if key.generation not in (None, holder.id):
        raise gone()
    if holder.id != record.id:
        record.replay_of = holder.id
    await deliver(source, key, outlet, record)
