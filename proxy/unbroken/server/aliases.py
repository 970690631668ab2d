"""Where a stored response really is, when a retry or a fallback made it under another id or elsewhere."""

from collections import OrderedDict

import msgspec

MOST_ALIASES = 20_000


class Alias(msgspec.Struct, frozen=True, gc=False):
    id: str
    mark: str = ""
    """The mark of the upstream that stores it."""


class Aliases:
    """Keeps the most recent ones in memory."""

    def __init__(self) -> None:
        self._known: OrderedDict[str, Alias] = OrderedDict()

    def remember(self, clients_id: str, alias: Alias) -> None:
        self._known[clients_id] = alias
        if len(self._known) > MOST_ALIASES:
            self._known.popitem(last=False)

    async def find(self, clients_id: str) -> Alias | None:
        return self._known.get(clients_id)
