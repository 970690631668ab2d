"""Where a stored response really is, when a retry or a fallback made it under another id or elsewhere."""

from collections import OrderedDict
from contextlib import suppress

import msgspec

from unbroken.journal.recorder import Journal
from unbroken.journal.store import StoreError

MOST_ALIASES = 20_000


class Alias(msgspec.Struct, frozen=True, gc=False):
    id: str
    mark: str = ""
    """The mark of the upstream that stores it."""


class Aliases:
    """The most recent are in memory. The journal has those from before a restart, and other replicas'."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._known: OrderedDict[str, Alias] = OrderedDict()

    def remember(self, clients_id: str, alias: Alias) -> None:
        self._known[clients_id] = alias
        if len(self._known) > MOST_ALIASES:
            self._known.popitem(last=False)
        self._journal.note_alias(clients_id, alias.id, alias.mark)

    async def find(self, clients_id: str) -> Alias | None:
        if known := self._known.get(clients_id):
            return known
        with suppress(StoreError):
            if stored := await self._journal.ask(lambda store: store.alias(clients_id)):
                return Alias(*stored)
        return None
