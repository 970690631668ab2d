"""What all requests share."""

import asyncio
from collections.abc import Callable

from unbroken.dialects import StreamSpec
from unbroken.journal.recorder import Journal
from unbroken.journal.store import Store
from unbroken.recovery.memory import Pool
from unbroken.recovery.stream import Stream
from unbroken.server.aliases import Aliases, JournalledAliases
from unbroken.server.attempt import Relay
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
        self.metrics = Metrics(self.health)
        self.journal = Journal(store, self.metrics)
        self.aliases: Aliases = JournalledAliases(self.journal)
        self.observers: list[Observer] = [self.metrics, RequestLog(), self.journal]
        # A capture replaces these two, to see the bytes of each attempt.
        self.new_stream: Callable[[StreamSpec, Record], Stream] = lambda spec, record: spec.build()
        self.feed_of: Callable[[Relay, Record], Callable[[bytes], None]] = lambda relay, record: relay.feed

    def tell(self, news: Callable[[Observer], None]) -> None:
        for observer in self.observers:
            try:
                news(observer)
            except Exception:  # an observer must never cost a request
                log.exception("%s failed", type(observer).__name__)
