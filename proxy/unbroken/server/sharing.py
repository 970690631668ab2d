"""Lets one replica's open breaker spare the others from finding out for themselves."""

from collections.abc import Callable

from unbroken.config import Config
from unbroken.journal.store import Opening
from unbroken.server.services import Services
from unbroken.upstreams.health import Target


def share_breakers(services: Services, config: Callable[[], Config]) -> None:
    def adopt(opening: Opening) -> None:
        for route in config().routes.values():
            known = route.label == opening.route and any(u.name == opening.upstream for u in route.upstreams)
            if known and route.policy.breaker:
                target = Target(opening.route, opening.upstream, opening.model)
                services.health.breaker(target, route.policy.breaker).adopt(opening.seconds)

    journal = services.journal
    journal.on_opening = adopt
    services.health.on_open.append(lambda target, seconds: journal.note_opening(Opening(*target, seconds)))
