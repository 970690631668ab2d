"""What all requests share."""

import asyncio
from collections.abc import Callable

from unbroken.journal.recorder import Journal
from unbroken.journal.store import Store
from unbroken.recovery.memory import Pool
from unbroken.recovery.messages import Remember
from unbroken.server.aliases import Alias, Aliases, JournalledAliases
from unbroken.telemetry.logs import RequestLog, log
from unbroken.telemetry.metrics import Metrics
from unbroken.telemetry.record import Observer, Record
from unbroken.transport.client import Client
from unbroken.upstreams.health import Health


class Services:
    def __init__(self, store: Store | None = None) -> None:
        self.loop = asyncio.get_running_loop()
        self.client = Client()
        self.health = Health(self.loop.time)
        self.bodies = Pool()
        self.held = Pool()
        self.captured = Pool()
        self.metrics = Metrics(self.health)
        self.journal = Journal(store, self.metrics)
        self.aliases: Aliases = JournalledAliases(self.journal)
        self.observers: list[Observer] = [self.metrics, RequestLog(), self.journal]

    def announce(self, record: Record) -> None:
        self.tell(lambda observer: observer.advanced(record))

    def remember(self, alias: Remember) -> None:
        self.aliases.remember(alias.clients_id, Alias(alias.real_id, alias.mark))

    def tell(self, news: Callable[[Observer], None]) -> None:
        for observer in self.observers:
            try:
                news(observer)
            except Exception:  # an observer must never cost a request
                log.exception("%s failed", type(observer).__name__)
