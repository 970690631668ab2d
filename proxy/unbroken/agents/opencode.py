import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from unbroken.agents import reading
from unbroken.agents.base import TRIAL_KEY, TRIAL_PROMPT, Agent, Launch, Request, Session, TrialLaunch
from unbroken.agents.reading import Environment
from unbroken.recovery.policy import Seal
from unbroken.recovery.profile import AGENTS_WAIT, Profile

_INLINE = "OPENCODE_CONFIG_CONTENT"
_FILES = ("opencode.json", "opencode.jsonc")
_SDKS = {
    "anthropic": ("ANTHROPIC_BASE_URL", "https://api.anthropic.com/v1"),
    "openai": ("OPENAI_BASE_URL", "https://api.openai.com/v1"),
    "google": ("", "https://generativelanguage.googleapis.com/v1beta"),
}
_PROFILE = Profile(wait=AGENTS_WAIT, seal=Seal.OPEN)


class Opencode(Agent):
    command = "opencode"
    title = "opencode"
    stall_limit = 300.0
    javascript = True
    user_agents = ("opencode/",)

    def profile(self, request: Request, session: Session) -> Profile:
        return _PROFILE

    def read_session(self, arguments: Sequence[str], environ: Environment) -> Session:
        """Its user's files come first, then a project's, and then the inline settings."""
        folder = Path(environ.get("XDG_CONFIG_HOME") or reading.home(environ) / ".config", "opencode")
        files = [folder / name for name in ("config.json", *_FILES)]
        files += [Path(environ["OPENCODE_CONFIG"])] if environ.get("OPENCODE_CONFIG") else []
        names = (f"{below}{name}" for below in ("", ".opencode/") for name in _FILES)
        projects = reading.projects_files(*names, but=files, arguments=arguments)
        read_last = str(reading.home(environ) / ".opencode"), environ.get("OPENCODE_CONFIG_DIR")
        projects += [Path(each, name) for each in read_last if each for name in _FILES]
        upper = [*map(reading.jsonc_in, projects)]
        by_projects = _base_urls(*upper).keys()
        inline = _filled_in(_base_urls(_inline(environ)), environ)
        layers = [*map(reading.jsonc_in, files)]
        base_urls = _filled_in(_base_urls(*layers), environ) | inline
        all_layers = *layers, *reversed(upper), _inline(environ)
        timers, chosen = _options("chunkTimeout", *all_layers), _filled_in(_base_urls(*all_layers), environ)
        urls = {name: chosen.get(name) or _unset(name, environ) for name in timers}
        fixed = by_projects - inline.keys()
        if environ.get(_INLINE, "").strip("{} ") and not _inline(environ):
            fixed = set(base_urls)  # a stand-in would replace what we could not read
        return Session(
            base_urls=base_urls,
            fixed=frozenset(fixed | {"amazon-bedrock"}),  # SigV4 covers the URL
            stall_limits=reading.limits_among(
                {_host(url): timers[name] for name, url in urls.items() if url}
            ),
            prints_at_the_end="run" in arguments[:1],
        )

    def redirect(self, launch: Launch, setting: str, url: str) -> None:
        inline = place = _inline(launch.environment)
        for name in ("provider", setting, "options"):
            place[name] = reading.section(place.get(name))
            place = place[name]
        place["baseURL"] = url or _unset(setting, launch.environment)
        launch.environment[_INLINE] = json.dumps(inline)

    def trial(self, url: str, terminal: bool, work: Path) -> TrialLaunch:
        provider = {"options": {"baseURL": f"{url}/v1", "apiKey": TRIAL_KEY}, "models": {"scripted": {}}}
        errands = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")
        return TrialLaunch(
            ["run", "--model", "anthropic/scripted", TRIAL_PROMPT],
            {f"OPENCODE_DISABLE_{errand}": "1" for errand in errands},
            {".config/opencode/opencode.json": json.dumps({"provider": {"anthropic": provider}})},
        )


def _unset(provider: str, environ: Environment) -> str:
    """It takes an empty `baseURL` for a URL, so this is the one that its SDK would choose."""
    variable, default = _SDKS.get(provider, ("", ""))
    return environ.get(variable) or default


def _inline(environ: Environment) -> dict[str, Any]:
    return reading.section(reading.json_value(reading.plain_json(environ.get(_INLINE, ""))))


def _filled_in(base_urls: dict[str, Any], environ: Environment) -> dict[str, str]:
    variable = re.compile(r"\{env:([^}]*)\}")
    return reading.urls_among(
        {
            name: variable.sub(lambda match: environ.get(match[1], ""), str(url))
            for name, url in base_urls.items()
        }
    )


def _host(url: str) -> str:
    with suppress(ValueError):
        return urlsplit(url).hostname or url
    return url


def _base_urls(*layers: dict[str, Any]) -> dict[str, Any]:
    return _options("baseURL", *layers)


def _options(option: str, *layers: dict[str, Any]) -> dict[str, Any]:
    """By provider. Later layers win."""
    providers = (each for layer in layers for each in reading.section(layer.get("provider")).items())
    found = ((name, reading.at(provider, "options", option)) for name, provider in providers)
    return {name: value for name, value in found if value not in (None, "")}
