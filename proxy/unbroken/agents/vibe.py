import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from unbroken.agents import reading
from unbroken.agents.base import TRIAL_KEY, TRIAL_PROMPT, Agent, Launch, Request, Session, TrialLaunch
from unbroken.agents.reading import Environment
from unbroken.recovery.policy import Seal
from unbroken.recovery.profile import AGENTS_WAIT, Profile

_PROVIDERS = "VIBE_PROVIDERS"
_OWN_WAIT = 270.0  # it retries for 300 s, but begins no pause that would end later


class MistralVibe(Agent):
    command = "vibe"
    title = "Mistral Vibe"
    default_urls = ("https://api.mistral.ai",)

    def sent(self, headers: Mapping[str, str]) -> bool:
        """It gives only a library's name, and its session in this header."""
        libraries = ("mistral-client-python/", "python-httpx/")
        return "x-affinity" in headers and headers.get("User-Agent", "").startswith(libraries)

    def profile(self, request: Request, session: Session) -> Profile:
        # It drops an unclosed block of Messages, but would send a closed one back with no signature.
        seal = Seal.OPEN if request.api == "anthropic" else Seal.BLOCK
        return Profile(
            wait=_OWN_WAIT if _compacts_in_context(request) else AGENTS_WAIT,
            seal=seal,
            repeats_after_reset=True,
            expects_no_ending=request.model in session.without_endings,
        )

    def read_session(self, arguments: Sequence[str], environ: Environment) -> Session:
        own = _config_path(environ)
        base_urls = {name: provider.get("api_base") for name, provider in _providers(environ).items()}
        files = reading.projects_files(".vibe/config.toml", but=[own], arguments=arguments)
        projects = map(reading.toml_in, files)
        settings = reading.toml_in(own)
        timer = environ.get("VIBE_API_STREAM_IDLE_TIMEOUT") or settings.get("api_stream_idle_timeout")
        return Session(
            stall_limits=reading.limits_among({"": timer}, unit=1),
            without_endings=_without_endings(settings, _providers(environ)),
            base_urls=reading.urls_among(base_urls),
            fixed=frozenset(name for project in projects for name in _by_name(project.get("providers"))),
            network=reading.network_among(reading.dotenv_in(own.with_name(".env")), unless_in=environ),
            prints_at_the_end=reading.has_flag(arguments, "-p", "--prompt", "--prompt-file"),
        )

    def redirect(self, launch: Launch, setting: str, url: str) -> None:
        """A provider in the variable replaces the whole of the file's one of that name."""
        moved = _providers(launch.environment)[setting] | {"api_base": url}
        providers = _in_the_variable(launch.environment) | {setting: moved}
        launch.environment[_PROVIDERS] = json.dumps(list(providers.values()), default=str)

    def trial(self, url: str, terminal: bool, work: Path) -> TrialLaunch:
        config = [
            *(f"enable_{errand} = false" for errand in ("telemetry", "update_checks", "auto_update")),
            'active_model = "scripted"',
            f'providers = [{{name = "trial", api_base = "{url}/v1", api_key_env_var = "TRIAL_KEY"}}]',
            'models = [{name = "scripted", provider = "trial", alias = "scripted"}]',
        ]
        # It would look for Mistral's key in the system's keyring.
        keys = dict.fromkeys(("TRIAL_KEY", "MISTRAL_API_KEY"), TRIAL_KEY)
        return TrialLaunch(
            ["--trust", "--prompt", TRIAL_PROMPT], keys, {".vibe/config.toml": "\n".join(config)}
        )


def _compacts_in_context(request: Request) -> bool:
    """When that fails it asks again in a lighter form, with no tools, which gets the whole wait."""
    last = reading.listed(request.field("messages") or request.field("input"))[-1:]
    return "You are performing a CONTEXT CHECKPOINT COMPACTION" in str(last) and bool(request.field("tools"))


def _without_endings(settings: dict[str, Any], providers: dict[str, dict[str, Any]]) -> frozenset[str]:
    named = [name for name, provider in providers.items() if provider.get("emits_finish_reason") is False]
    models = _by_name(settings.get("models"))
    return frozenset(name for name, model in models.items() if model.get("provider") in named)


def _config_path(environ: Environment) -> Path:
    return Path(environ.get("VIBE_HOME") or reading.home(environ) / ".vibe", "config.toml")


def _providers(environ: Environment) -> dict[str, dict[str, Any]]:
    return _by_name(reading.toml_in(_config_path(environ)).get("providers")) | _in_the_variable(environ)


def _in_the_variable(environ: Environment) -> dict[str, dict[str, Any]]:
    return _by_name(reading.json_value(environ.get(_PROVIDERS, "")))


def _by_name(providers: object) -> dict[str, dict[str, Any]]:
    return {str(each.get("name")): each for each in map(reading.section, reading.listed(providers))}
