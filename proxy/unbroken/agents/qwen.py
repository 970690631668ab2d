import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from unbroken.agents import reading
from unbroken.agents.base import (
    OUTAGES,
    TRIAL_KEY,
    TRIAL_PROMPT,
    Agent,
    Launch,
    Request,
    Session,
    TrialLaunch,
)
from unbroken.agents.reading import Environment
from unbroken.recovery.pacing import KEEPALIVE_EVERY
from unbroken.recovery.profile import AGENTS_WAIT, Errors, Profile
from unbroken.recovery.rungs import Rung

_CHANGES_MODEL_ON = Errors(statuses=frozenset({429, 503, 529}))
_LIFETIME = "QWEN_STREAM_MAX_LIFETIME_MS"
_USUAL_LIFETIME = 900.0
_PROJECTS_PROXY = "this project names a proxy, which ours would replace (export it as HTTPS_PROXY)"


class QwenCode(Agent):
    command = "qwen"
    title = "Qwen Code"
    user_agents = ("QwenCode/",)
    variables = ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL")
    heeds_servers_pauses = False
    stall_limit = 240.0
    javascript = True

    def may_have_sent(self, headers: Mapping[str, str]) -> bool:
        """To a gateway for Messages it gives Claude Code's name, with its own version."""
        return headers.get("User-Agent", "").startswith("claude-cli/0.")

    def profile(self, request: Request, session: Session) -> Profile:
        remedies = _CHANGES_MODEL_ON if session.can_leave(request.model) else Errors()
        if session.prints_at_the_end and _saves_memories(request):
            remedies = OUTAGES
        on_messages, timer = request.api == "anthropic", session.stall_limit(request, self.stall_limit)
        # That timer counts only events: no ping of Messages, and none of the echoes between keep-alives.
        is_kept_alive = not on_messages and timer > KEEPALIVE_EVERY
        return Profile(
            wait=AGENTS_WAIT,
            rung=Rung.WHOLE_THINKING if on_messages else None,  # it saves a fragment under the next signature
            own_remedies=remedies,
            keepalive_limit=_USUAL_LIFETIME if is_kept_alive else min(_USUAL_LIFETIME, timer),
            repeats_after_reset=True,
        )

    def read_session(self, arguments: Sequence[str], environ: Environment) -> Session:
        """A variable comes from the shell, or else a project, or else the user's files."""
        home = reading.home(environ)
        folder = Path(environ.get("QWEN_HOME") or home / ".qwen")
        own_files = home / ".env", folder / ".env", folder / "settings.json"
        settings = reading.jsonc_in(folder / "settings.json")
        variables = reading.section(settings.get("env")) | reading.dotenv_in(*own_files[:2])
        projects = [*map(reading.jsonc_in, reading.projects_files(".qwen/settings.json", but=own_files))]
        by_projects = {
            name: value for project in projects for name, value in reading.section(project.get("env")).items()
        } | reading.dotenv_in(*reading.projects_files(".env", ".qwen/.env", but=own_files))
        # It saves the URL of a model that the user picks, so a stand-in for one would outlive the run.
        models = _models_urls(settings) | {
            "--openai-base-url": reading.flag_value(arguments, "--openai-base-url")
        }
        fallbacks = [each.get("modelFallbacks") for each in (settings, *projects)]
        fallbacks += [value for _, value in reading.flag_values(arguments, "--fallback-model")]
        by_variable = reading.limits_among({"": {**variables, **environ}.get("QWEN_STREAM_IDLE_TIMEOUT_MS")})
        here = reading.jsonc_in(Path(".qwen/settings.json"))
        return Session(
            base_urls=reading.urls_among(reading.only(variables, self.variables, unless_in=environ) | models),
            fixed=frozenset({*models, *(by_projects.keys() & self.variables)}),
            network=reading.network_among(variables, unless_in=environ),
            out_of_reach=_PROJECTS_PROXY * (_names_a_proxy(by_projects) and not _names_a_proxy(environ)),
            stall_limits=by_variable | _stall_limits(settings) | _stall_limits(here),
            fallback_model=reading.last_listed(fallbacks),
            prints_at_the_end=reading.has_flag(arguments, "-p", "--prompt")
            and not reading.has_flag(arguments, "--include-partial-messages"),
        )

    def outlast(self, launch: Launch, wait: float) -> None:
        """It ends a stream at a fixed age, and the wait counts towards that."""
        launch.raise_timer(_LIFETIME, wait + _USUAL_LIFETIME)

    def trial(self, url: str, terminal: bool, work: Path) -> TrialLaunch:
        settings = {
            "general": {"enableAutoUpdate": False},
            "memory": {"enableManagedAutoMemory": False},
            "privacy": {"usageStatisticsEnabled": False},
        }
        return TrialLaunch(
            ["--prompt", TRIAL_PROMPT],
            {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": TRIAL_KEY, "OPENAI_MODEL": "scripted"},
            {".qwen/settings.json": json.dumps(settings)},
        )


def _names_a_proxy(variables: Mapping[str, Any]) -> bool:
    return any(value for name, value in variables.items() if name.lower() in ("https_proxy", "http_proxy"))


def _saves_memories(request: Request) -> bool:
    """That side call follows the answer, which is not printed until it ends."""
    instructions = request.field("system") or reading.listed(request.field("messages"))[:1]
    return "You are now acting as the managed memory extraction subagent" in str(instructions)


def _stall_limits(settings: dict[str, Any]) -> dict[str, float]:
    holders = {"": settings.get("model")} | {
        str(reading.at(each, "id")): each for each in _models(settings).values()
    }
    chosen = {
        name: reading.at(each, "generationConfig", "streamIdleTimeoutMs") for name, each in holders.items()
    }
    return reading.limits_among(chosen)


def _models_urls(settings: dict[str, Any]) -> dict[str, Any]:
    found = {place: reading.at(model, "baseUrl") for place, model in _models(settings).items()}
    return {"security.auth.baseUrl": reading.at(settings, "security", "auth", "baseUrl"), **found}


def _models(settings: dict[str, Any]) -> dict[str, Any]:
    """By their places in the settings."""
    return {
        f"modelProviders.{name}.{index}": model
        for name, provider in reading.section(settings.get("modelProviders")).items()
        for index, model in enumerate(reading.listed(reading.at(provider, "models") or provider))
    }
