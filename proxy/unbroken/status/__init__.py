"""What an operator can watch under /_unbroken/: a page, its data, and live events."""

from collections.abc import Awaitable, Callable

from aiohttp import web

from unbroken.config import Config
from unbroken.server.services import Services
from unbroken.status import page
from unbroken.status.events import Events
from unbroken.status.history import History
from unbroken.status.summary import Summary
from unbroken.status.turns import Turns

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


def status_pages(services: Services, config: Callable[[], Config]) -> dict[str, Handler]:
    """Starts to observe requests, and returns each page by its path segment."""
    events, history = Events(services.turns, config), History(services)
    services.observers += [events, history]
    return {
        "": page.handle,
        "status": Summary(services, history, config).handle,
        "turns": Turns(history, config).handle,
        "events": events.handle,
    }
