"""`run` for an agent that `setup` has pointed: its own proxy takes the service's place for once."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from unbroken.config import Route
from unbroken.launch.agents import Launch, point
from unbroken.launch.detours import VARIABLES, Detours
from unbroken.setup import SetupError
from unbroken.setup.files import Settings, read
from unbroken.setup.ledger import Ledger
from unbroken.setup.plan import service_config

_CLAUDES = "ANTHROPIC_BASE_URL"


class PastService(Detours):
    """Takes a base URL at the service for the one that it stands for. Two proxies would both retry."""

    def __init__(self, proxy: str, configured: Mapping[str, Route]) -> None:
        super().__init__(proxy, configured)
        service = service_config()
        self._upstreams = {
            f"{service.listen.url}/{name}": route.upstreams[0].url for name, route in service.routes.items()
        }

    def add(self, name: str, base_url: str) -> str:
        for prefix, upstream in self._upstreams.items():
            if f"{base_url}/".startswith(f"{prefix}/"):
                return super().add(name, str(upstream).rstrip("/") + base_url.removeprefix(prefix))
        return super().add(name, base_url)


def is_set_up(command: Sequence[str]) -> bool:
    try:
        return bool(Ledger().paths(Path(command[0]).stem))
    except SetupError:
        return False  # `setup` and `doctor` say what is wrong


def point_past_service(
    command: Sequence[str], environ: Mapping[str, str], proxy: str, configured: Mapping[str, Route]
) -> tuple[Launch, Detours]:
    """Raises `UserError`."""
    agent = Path(command[0]).stem
    detours, ledger = PastService(proxy, configured), Ledger()
    ours = [ledger.still_ours(Settings(path, read(path))) for path in ledger.paths(agent)]
    variables = {key[-1]: url for edits in ours for key, url in edits.items() if key[-1] in VARIABLES}
    if agent != "claude":
        return point(command, {**variables, **environ}, detours), detours
    # Its file wins over the variable, and `--settings` over the file.
    launch = point(command, {**environ, **variables}, detours)
    if variables and not _has_other_settings(command, ledger.paths(agent)):
        launch.command[1:1] = "--settings", json.dumps({"env": {_CLAUDES: launch.environment[_CLAUDES]}})
    return launch, detours


def _has_other_settings(command: Sequence[str], ours: list[Path]) -> bool:
    """The flag would also win over a project's own gateway, and send its key elsewhere."""
    places = (
        file for folder in (Path.cwd(), *Path.cwd().parents) for file in folder.glob(".claude/settings*.json")
    )
    others = {place.resolve() for place in places} - {path.resolve() for path in ours}
    return any(word.startswith("--setting") for word in command) or any(map(_may_name_a_base_url, others))


def _may_name_a_base_url(path: Path) -> bool:
    try:
        return _CLAUDES.encode() in path.read_bytes()
    except OSError:
        return False  # nor can Claude Code read it
