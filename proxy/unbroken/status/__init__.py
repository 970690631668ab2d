"""What an operator can watch under /_unbroken/: a page, its data, and live events."""

from collections.abc import Awaitable, Callable, Mapping

from aiohttp import web

from unbroken.server.services import Services
from unbroken.status import page
from unbroken.status.events import Events
from unbroken.status.summary import Summary
from unbroken.transport.driver import Driver

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


def status_pages(services: Services, turns: Mapping[str, Driver]) -> dict[str, Handler]:
    """Starts to observe requests, and returns each page by its path segment."""
    events, summary = Events(turns), Summary(services, turns)
    services.observers += [events, summary]
    return {"": page.handle, "status": summary.handle, "events": events.handle}
