import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from unbroken.agents import reading
from unbroken.agents.base import OUTAGES, TRIAL_KEY, TRIAL_PROMPT, Agent, Request, Session, TrialLaunch
from unbroken.agents.reading import Environment
from unbroken.recovery.failures import Verdict
from unbroken.recovery.profile import AGENTS_WAIT, Errors, Profile

_BASE_URLS = ("GOOGLE_GEMINI_BASE_URL", "GOOGLE_VERTEX_BASE_URL", "CODE_ASSIST_ENDPOINT")
_NO_LOOPBACK = "its sandbox cannot reach the proxy; start it without the sandbox, or use `unbroken serve`"
_OFFERS_ANOTHER_MODEL_ON = Errors(
    verdicts=frozenset({Verdict.QUOTA}),
    names=frozenset({"model_capacity_exhausted", "model_capacity_exceeded", "quota_exhausted"}),
    words=("exhausted your capacity", "capacity exceeded"),
    pause_over=300.0,
)
# It ends the turn if it is asked for a longer pause.
_GOES_TO_FLASH_ON = replace(_OFFERS_ANOTHER_MODEL_ON, statuses=OUTAGES.statuses, longest_pause=30.0)
_LEFT_UNASKED = re.compile(r"gemini-3[\d.]*-flash-lite")  # for Flash; it stays on an older Flash-Lite


class GeminiCli(Agent):
    command = "gemini"
    title = "Gemini CLI"
    javascript = True
    user_agents = ("GeminiCLI",)
    default_urls = ("https://generativelanguage.googleapis.com", "https://cloudcode-pa.googleapis.com")
    variables = _BASE_URLS
    heeds_servers_pauses = False
    stall_limit = 300.0

    def profile(self, request: Request, session: Session) -> Profile:
        # With nobody to ask, it quits on those errors within seconds, so waiting serves it better.
        remedies = Errors() if session.is_headless else _OFFERS_ANOTHER_MODEL_ON
        chose_it = not session.is_headless and session.can_leave(request.model)
        if chose_it or _LEFT_UNASKED.fullmatch(request.model):
            remedies = _GOES_TO_FLASH_ON
        if _is_a_side_call(request):
            remedies = OUTAGES
        return Profile(wait=AGENTS_WAIT, own_remedies=remedies, reprints_after_reset=True)

    def read_session(self, arguments: Sequence[str], environ: Environment) -> Session:
        """It reads one `.env`, which is a project's if it trusts that project. The shell wins over it."""
        home = Path(environ.get("GEMINI_CLI_HOME") or reading.home(environ))
        own_files = home / ".gemini/.env", home / ".env"
        variables = reading.dotenv_in(*[*filter(os.path.exists, own_files)][:1])
        has_projects = bool(reading.projects_files(".gemini/.env", ".env", but=own_files))
        vertex = reading.only(environ, ["GOOGLE_VERTEX_BASE_URL"])  # `run` finds the others by itself
        in_the_file = reading.only(variables, _BASE_URLS, unless_in=environ)
        return Session(
            base_urls=reading.urls_among(in_the_file | vertex),
            fixed=frozenset(in_the_file if has_projects else ()),
            network={} if has_projects else reading.network_among(variables, unless_in=environ),
            out_of_reach=_NO_LOOPBACK * _is_shut_in(arguments, {**variables, **environ}, home),
            is_headless=reading.has_flag(arguments, "-p", "--prompt"),
            prints_at_the_end=reading.flag_value(arguments, "-o", "--output-format") == "json",
            fallback_model="flash" * _changes_model_unasked(arguments, {**variables, **environ}, home),
        )

    def trial(self, url: str, terminal: bool, work: Path) -> TrialLaunch:
        settings = {
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
            "privacy": {"usageStatisticsEnabled": False},
            "security": {"auth": {"selectedType": "gemini-api-key"}, "folderTrust": {"enabled": False}},
        }
        return TrialLaunch(
            ["--model", "gemini-2.5-pro", "--prompt", TRIAL_PROMPT],
            {"GOOGLE_GEMINI_BASE_URL": url, "GEMINI_API_KEY": TRIAL_KEY, "GEMINI_CLI_NO_RELAUNCH": "true"},
            {".gemini/settings.json": json.dumps(settings)},
        )


def _is_a_side_call(request: Request) -> bool:
    """Only those ask for JSON, such as the one before each turn that chooses its model."""
    config = request.field("generationConfig") or reading.at(request.field("request"), "generationConfig")
    return bool(reading.at(config, "responseJsonSchema"))


def _changes_model_unasked(arguments: Sequence[str], environ: Environment, home: Path) -> bool:
    """It does so in a terminal, if the choice of model is left to it, as by default."""
    saved = reading.at(reading.jsonc_in(home / ".gemini/settings.json"), "model", "name")
    model = reading.flag_value(arguments, "-m", "--model") or environ.get("GEMINI_MODEL") or saved
    return str(model or "auto").startswith("auto") and os.isatty(0) and os.isatty(1)


def _is_shut_in(arguments: Sequence[str], environ: Environment, home: Path) -> bool:
    """It starts itself again in a container, or on macOS under a profile that may have its own proxy."""
    setting = reading.at(reading.jsonc_in(home / ".gemini/settings.json"), "tools", "sandbox")
    if isinstance(setting, dict):
        setting = setting.get("enabled") and (setting.get("command") or True)
    if reading.has_flag(arguments, "-s", "--sandbox", "--no-sandbox"):
        setting = not {"--no-sandbox", "--sandbox=false"}.intersection(arguments)
    kind = environ.get("GEMINI_SANDBOX", "").strip().lower() or str(setting or "").lower()
    if environ.get("SANDBOX") or kind in ("", "0", "false"):  # the first is set inside the sandbox
        return False
    shares_loopback = sys.platform == "darwin" and kind in ("1", "true", "sandbox-exec")
    return not shares_loopback or bool(environ.get("GEMINI_SANDBOX_PROXY_COMMAND"))
