"""Where each agent keeps its base URLs, and which values there would lead it through the proxy."""

import json
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from yarl import URL

from unbroken.config import values
from unbroken.config.model import BUILT_IN_ROUTES, is_loopback
from unbroken.launch.agents import SIGNS_ITS_HOST, ask, codex_base_urls, codex_default
from unbroken.launch.detours import VARIABLES, Detours
from unbroken.setup import SetupError
from unbroken.setup.files import Settings, short
from unbroken.setup.formats import Key

_GEMINI_VARIABLES = {
    "gemini-api-key": "GOOGLE_GEMINI_BASE_URL",
    "gateway": "GOOGLE_GEMINI_BASE_URL",
    "oauth-personal": "CODE_ASSIST_ENDPOINT",
}
"""By its kind of login."""
_OPENCODE_PROVIDERS = {
    "anthropic": ("anthropic", "/v1", "ANTHROPIC_BASE_URL", ("ANTHROPIC_API_KEY",)),
    "openai": ("openai", "/v1", "OPENAI_BASE_URL", ("OPENAI_API_KEY",)),
    "google": ("gemini", "/v1beta", "", ("GOOGLE_GENERATIVE_AI_API_KEY", "GEMINI_API_KEY")),
}
"""Its route, its SDK's version, the variable that replaces its base URL, and those that hold its key."""


class Pointing:
    """Collects what one agent's files should say."""

    def __init__(
        self, read: Callable[[Path], Settings], detours: Detours, proxy: str, shell: dict[str, str]
    ) -> None:
        self.read = read
        self.wanted: dict[Path, dict[Key, str]] = {}
        self.routes: list[str] = []
        self.notes: list[str] = []
        self.by_hand = False
        self.shell = shell
        """What the shell has told us, this time or an earlier one."""
        self.environment: dict[str, str] = {}
        """What its own settings add to its environment."""
        self._detours, self._proxy = detours, URL(proxy)

    def exported(self, variable: str) -> str | None:
        """A base URL. A shell that lacks it must not send a gateway's key back to the provider."""
        value = os.environ.get(variable)
        if value and not self._is_ours(value):
            self.shell[variable] = value
        return self.shell.get(variable, value)

    def has_key(self, variable: str) -> bool:
        if os.environ.get(variable):
            self.shell[variable] = "set"
        return variable in self.shell

    def want(self, file: Settings, key: Key, value: str) -> None:
        self.wanted.setdefault(file.path, {})[key] = value

    def lead(self, file: Settings, key: Key, base_url: object) -> None:
        """Put a route in front of `base_url`."""
        try:
            url = values.url(str(base_url))
            if re.search(r"\{\w+", str(base_url)):
                raise ValueError("is filled in by the agent")
        except ValueError as error:
            self.notes.append(f"{'.'.join(key)} stays as it is, and unprotected: its value {error}")
            return
        if self._is_ours(str(url)):
            detour, self.by_hand = str(base_url), True
        else:
            detour = self._detours.add(f"to-{url.host_port_subcomponent}", str(url))
        self.want(file, key, detour)
        self.routes += URL(detour).parts[1:2]

    def _is_ours(self, base_url: str) -> bool:
        with suppress(ValueError):
            return is_loopback((url := URL(base_url)).host or "") and url.port == self._proxy.port
        return False


def _claude(pointing: Pointing, folder: Path) -> None:
    """Its file wins over the shell's variables."""
    file = pointing.read(folder / "settings.json")
    try:
        json.loads(file.content.strip() or "{}")
    except json.JSONDecodeError as error:
        raise SetupError(
            f"{short(file.path)}: Claude Code ignores all of a file that has a comment or a trailing comma; "
            f"look at line {error.lineno}"
        ) from None
    pointing.environment = {name: str(value) for name, value in _section(file.get(("env",))).items()}
    environ = {**os.environ, **pointing.environment}
    for cloud in ("BEDROCK", "VERTEX", "FOUNDRY"):
        if environ.get(variable := f"CLAUDE_CODE_USE_{cloud}", "").lower() in ("1", "true", "yes", "on"):
            pointing.notes.append(f"with {variable} it ignores ANTHROPIC_BASE_URL, so it stays as it is")
            return
    base_url = file.get(("env", "ANTHROPIC_BASE_URL")) or pointing.exported("ANTHROPIC_BASE_URL")
    pointing.lead(file, ("env", "ANTHROPIC_BASE_URL"), base_url or BUILT_IN_ROUTES["anthropic"])
    if not base_url:
        pointing.notes.append("Claude Code turns Remote Control off behind any base URL, this one included")
        if "ENABLE_TOOL_SEARCH" not in environ:
            pointing.want(file, ("env", "ENABLE_TOOL_SEARCH"), "true")  # which it would turn off too


def _codex(pointing: Pointing, folder: Path) -> None:
    main = pointing.read(folder / "config.toml")
    for file in (main, *map(pointing.read, sorted(folder.glob("*.config.toml")))):
        for name, base_url in codex_base_urls(file.values).items():
            pointing.lead(file, tuple(name.split(".")), base_url)
    if main.get(key := ("openai_base_url",)):
        return
    environ = {name: value for name, value in os.environ.items() if name != "OPENAI_BASE_URL"}  # as Codex
    system_wide = pointing.read(Path("/etc/codex/config.toml"))
    if base_url := system_wide.get(key) or codex_default(["codex"], environ):
        pointing.lead(main, key, base_url)
    elif not pointing.wanted:
        pointing.notes.append("its upstream depends on its login; run `codex login`, and then setup again")


def _gemini(pointing: Pointing, folder: Path) -> None:
    """It reads one `.env` file only, so a new one must not hide the one that holds its key."""
    places = folder / ".env", folder.parent / ".env"
    file = pointing.read(next(filter(Path.is_file, places), places[0]))
    settings, selected = pointing.read(folder / "settings.json"), ("security", "auth", "selectedType")
    environ, login = {**file.values, **os.environ}, settings.get(selected)
    other_login = "true" in (environ.get("GOOGLE_GENAI_USE_VERTEXAI"), environ.get("GOOGLE_GENAI_USE_GCA"))
    has_key = "GEMINI_API_KEY" in file.values or pointing.has_key("GEMINI_API_KEY")
    if login is None and has_key and not other_login:
        login = "gemini-api-key"
        pointing.want(settings, selected, login)  # it would take a base URL for another kind of login
    if (variable := _GEMINI_VARIABLES.get(str(login))) not in VARIABLES:
        pointing.notes.append("it has neither an API key nor a Google login, so it stays as it is")
        return
    key = (variable,)
    pointing.lead(file, key, pointing.exported(variable) or file.get(key) or VARIABLES[variable][1])
    ours = pointing.wanted.get(file.path, {}).get(key)
    if ours and os.environ.get(variable, ours) != ours:
        pointing.notes.append(f"your shell's {variable} wins over {short(file.path)}; set it to {ours}")


def _opencode(pointing: Pointing, folder: Path) -> None:
    """Later files win. Naming a provider offers its models, so one is named only if it is in use."""
    logins = answer.stdout.lower() if (answer := ask(["opencode", "auth", "list"], os.environ)) else ""
    places = [folder / name for name in ("config.json", "opencode.json", "opencode.jsonc")]
    found = [pointing.read(place) for place in places if place.exists()] or [pointing.read(places[1])]
    named = {name: file for file in found for name in _section(file.get(("provider",)))}
    unpointed = dict(_OPENCODE_PROVIDERS)
    for file in found:
        for name in _section(file.get(("provider",))):
            key = ("provider", name, "options", "baseURL")
            if (base_url := file.get(key)) and name != SIGNS_ITS_HOST:
                pointing.lead(file, key, base_url)
            if base_url or file.get(("provider", name, "api")):
                unpointed.pop(name, None)
    for name, (route, version, variable, keys) in unpointed.items():
        if name in named or any(map(pointing.has_key, keys)) or re.search(rf"\s{name}\s+\S*api\b", logins):
            base_url = pointing.exported(variable) or BUILT_IN_ROUTES[route] + version
            pointing.lead(named.get(name, found[-1]), ("provider", name, "options", "baseURL"), base_url)
    if not (pointing.wanted or pointing.notes):
        pointing.notes.append("it has no provider with a baseURL, and no key for Anthropic, OpenAI or Google")


def _section(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


class Agent(msgspec.Struct, frozen=True):
    command: str
    title: str
    route: str
    """The built-in route that it uses unless it is told otherwise."""
    variable: str
    """What moves its settings."""
    default: str
    below: str
    point: Callable[[Pointing, Path], None]

    @property
    def folder(self) -> Path:
        return Path(os.environ.get(self.variable) or Path.home() / self.default, self.below).absolute()

    @property
    def present(self) -> bool:
        """An IDE's extension brings its own copy of the program, and shares the settings."""
        return bool(shutil.which(self.command)) or self.folder.is_dir()


AGENTS = {
    agent.command: agent
    for agent in (
        Agent("claude", "Claude Code", "anthropic", "CLAUDE_CONFIG_DIR", ".claude", "", _claude),
        Agent("codex", "Codex", "openai", "CODEX_HOME", ".codex", "", _codex),
        Agent("gemini", "Gemini CLI", "gemini", "GEMINI_CLI_HOME", "", ".gemini", _gemini),
        Agent("opencode", "opencode", "anthropic", "XDG_CONFIG_HOME", ".config", "opencode", _opencode),
    )
}


def chosen(names: tuple[str, ...]) -> list[Agent]:
    """Those that are named, or else those that are here. Raises `SetupError`."""
    for name in names:
        if not AGENTS[name].present:
            raise SetupError(f"{name} is not on PATH, and has no settings in {short(AGENTS[name].folder)}")
    return [agent for name, agent in AGENTS.items() if (name in names if names else agent.present)]
