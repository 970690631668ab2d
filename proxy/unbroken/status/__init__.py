"""What an operator can watch under /_unbroken/: a page, its data, and live events."""

from collections.abc import Callable
from functools import partial

from unbroken.config import Config
from unbroken.server.services import Services
from unbroken.status import page, summary, turns
from unbroken.status.events import Events
from unbroken.status.history import History
from unbroken.transport.listener import Handler


def status_pages(services: Services, config: Callable[[], Config]) -> dict[str, Handler]:
    """Starts to observe requests, and returns each page by its path segment."""
    events, history = Events(services.turns, config), History(services)
    services.observers += [events, history]
    return {
        "": page.handle,
        "status": partial(summary.handle, services, history, config),
        "turns": partial(turns.handle, history, config),
        "events": events.handle,
    }
