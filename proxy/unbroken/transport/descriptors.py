"""How many requests and connections fit under the limit on open files."""

import sys
from typing import NamedTuple

_OWN = 48  # for the event loop, listeners, the journal and name look-ups
_NO_LIMIT = 1 << 31


class Room(NamedTuple):
    limit: int
    connections: int
    """Clients get half of what is left, and upstreams the other half."""
    requests: int
    """Somewhat fewer: a refusal needs a client's connection, and a hedge a second one to an upstream."""


def room() -> Room:
    limit = _NO_LIMIT
    if sys.platform != "win32":
        import resource

        soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        limit = soft if 0 < soft < limit else limit
    spare = max(limit - _OWN, 4)
    return Room(limit, spare // 2, spare * 4 // 9)
