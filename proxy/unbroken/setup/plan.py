"""Works out every change that `setup` would make, and makes none. `doctor` compares with it too."""

import os
from collections.abc import Sequence

import msgspec

from unbroken.config import Address, Config, load
from unbroken.config.model import BUILT_IN_ROUTES
from unbroken.launch.detours import Detours
from unbroken.setup import SetupError
from unbroken.setup.agents import AGENTS, Agent, Pointing
from unbroken.setup.files import Settings, read, short
from unbroken.setup.formats import Key
from unbroken.setup.ledger import Change, Ledger
from unbroken.setup.probe import diversion
from unbroken.setup.service import config_path, inherited

PROXY = "unbroken"
"""Who owns the proxy's own configuration in the ledger."""


class Step(msgspec.Struct):
    """For one agent, or for the proxy's configuration."""

    title: str
    changes: list[Change] = []
    notes: list[str] = []
    routes: list[str] = []
    error: str | None = None
    points_already: bool = False
    """Whether the user has pointed it at the proxy by hand."""


class Plan(msgspec.Struct):
    config: Config
    own: Step
    agents: dict[str, Step]
    variables: dict[str, str]
    """The service's."""

    @property
    def routes(self) -> set[str]:
        return {route for step in self.agents.values() for route in step.routes}


def service_config() -> Config:
    """Raises `ConfigError`."""
    return load(config_path() if config_path().exists() else None)


def plan_setup(agents: Sequence[Agent], ledger: Ledger) -> Plan:
    """Raises `UserError`, unless the trouble is one agent's alone."""
    config = service_config()
    if config.tokens or not config.listen.port:
        raise SetupError(
            f"{short(config_path())}: agents need a fixed port, and have no access token to send"
        )
    proxy = config.listen.url
    detours, steps, environ = Detours(proxy, config.routes), {}, dict(os.environ)
    for agent in AGENTS.values():
        if agent not in agents and not ledger.paths(agent.command):
            continue
        pointing = Pointing(ledger.users_own, detours, proxy, ledger.shell(agent.command))
        step = Step(agent.title)
        try:
            agent.point(pointing, agent.folder)
            if trouble := diversion({**os.environ, **pointing.environment}, proxy):
                raise SetupError(trouble)
            step.changes = _changes(ledger, agent, pointing)
            step.notes, step.routes, step.points_already = pointing.notes, pointing.routes, pointing.by_hand
        except SetupError as error:
            step.error = str(error)
        environ |= pointing.environment  # also of an agent that was pointed earlier, and is not named now
        if agent in agents:
            steps[agent.command] = step
    return Plan(config, _own_step(ledger, detours), steps, inherited(environ))


def plan_undo(owner: str, title: str, ledger: Ledger) -> Step:
    try:
        return Step(title, [c for path in ledger.paths(owner) if (c := ledger.change(owner, path, {}))])
    except SetupError as error:
        return Step(title, error=str(error))


def _changes(ledger: Ledger, agent: Agent, pointing: Pointing) -> list[Change]:
    """An edit that is no longer wanted goes, unless it is in another profile's folder."""
    earlier = [path for path in ledger.paths(agent.command) if path.parent == agent.folder]
    wanted = {path: pointing.wanted.get(path, {}) for path in (*pointing.wanted, *earlier)}
    changes = (ledger.change(agent.command, path, edits, pointing.shell) for path, edits in wanted.items())
    return [change for change in changes if change]


def _own_step(ledger: Ledger, detours: Detours) -> Step:
    path = config_path()
    current = Settings(path, read(path))
    added: dict[Key, str] = {} if path.exists() else {("listen",): str(Address())}
    if detours.origins:
        kept = {} if current.get(("routes",)) else BUILT_IN_ROUTES  # a file's routes replace them
        added |= {("routes", name): str(url) for name, url in (kept | detours.origins).items()}
    change = ledger.change(PROXY, path, ledger.still_ours(current) | added) if added else None
    return Step("The proxy's configuration", [change] if change else [])
