"""Where a stored response really is, when a retry or a fallback made it under another id or elsewhere."""

from collections import OrderedDict
from contextlib import suppress

from unbroken.journal.recorder import Journal
from unbroken.journal.store import StoreError

MOST_ALIASES = 20_000


class Aliases:
    """The most recent are in memory. The journal has those from before a restart, and other replicas'."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._known: OrderedDict[str, tuple[str, str]] = OrderedDict()

    def remember(self, clients_id: str, real_id: str, mark: str) -> None:
        self._known[clients_id] = real_id, mark
        if len(self._known) > MOST_ALIASES:
            self._known.popitem(last=False)
        self._journal.note_alias(clients_id, real_id, mark)

    async def find(self, clients_id: str) -> tuple[str, str] | None:
        """The real id, and the mark of the upstream that stores it."""
        if known := self._known.get(clients_id):
            return known
        with suppress(StoreError):
            return await self._journal.ask(lambda store: store.alias(clients_id))
        return None
