"""/_unbroken/status: all that the page shows, as JSON."""

import time
from collections import Counter, deque
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec
from aiohttp import web

from unbroken import __version__
from unbroken.journal.advice import advise
from unbroken.journal.store import Query, StoreError
from unbroken.server.services import Services
from unbroken.status.events import CHECKPOINT_EVERY
from unbroken.status.progress import checkpoint
from unbroken.telemetry.record import Observer, Outcome, Record
from unbroken.transport.driver import Driver

CONSIDERED = 1000
LISTED = 50
_REMEMBERED = 200  # for when the journal is off, down, or a moment behind


class Summary(Observer):
    def __init__(self, services: Services, turns: Mapping[str, Driver]) -> None:
        self._services = services
        self._turns = turns
        self._latest: deque[Record] = deque(maxlen=_REMEMBERED)

    def finished(self, record: Record) -> None:
        self._latest.append(record)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        records, journal, now = await self._ended(), self._services.journal, self._services.loop.time()
        summary = {
            "version": __version__,
            "time": time.time(),
            "journal": {"store": journal.store and journal.store.name, "trouble": journal.trouble},
            "running": len(self._turns),
            "live": [
                checkpoint(t, now - CHECKPOINT_EVERY, now) for t in islice(self._turns.values(), LISTED)
            ],
            "outcomes": Counter(record.outcome for record in records),
            "recent": records[:LISTED],
            "breakers": self._breakers(now),
            "cuts": _cuts(records),
            "advice": advise(records),
        }
        headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
        return web.Response(
            body=msgspec.json.encode(summary), content_type="application/json", headers=headers
        )

    async def _ended(self) -> list[Record]:
        """Newest first."""
        records = {}
        with suppress(StoreError):
            entries = await self._services.journal.ask(lambda store: store.records(Query(limit=CONSIDERED)))
            records = {record.id: record for _, record in entries if record.outcome}
        records |= {record.id: record for record in self._latest}
        return sorted(records.values(), key=lambda r: r.time + r.duration, reverse=True)[:CONSIDERED]

    def _breakers(self, now: float) -> list[dict[str, Any]]:
        breakers = sorted(
            self._services.health.breakers(), key=lambda pair: (pair[1].state == "closed", pair[0])
        )
        return [
            {**target._asdict(), "state": breaker.state, "wait": round(max(breaker.open_until - now, 0), 1)}
            for target, breaker in breakers[:LISTED]
        ]


def _cuts(records: list[Record]) -> list[dict[str, Any]]:
    every = Counter((cut.cause, cut.phase) for record in records for cut in record.cuts)
    survived = Counter(
        (cut.cause, cut.phase)
        for record in records
        if record.outcome is Outcome.RECOVERED
        for cut in record.cuts
    )
    return [
        {"cause": cause, "phase": phase, "cuts": count, "recovered": survived[cause, phase]}
        for (cause, phase), count in every.most_common()
    ]
