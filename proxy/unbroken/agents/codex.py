import json
import re
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from unbroken.agents import reading
from unbroken.agents.base import TRIAL_KEY, TRIAL_PROMPT, Agent, Launch, Request, Session, TrialLaunch
from unbroken.agents.reading import Environment
from unbroken.recovery.policy import Seal
from unbroken.recovery.profile import AGENTS_WAIT, Profile
from unbroken.recovery.rungs import Rung

_OLDEST_RETRACTING = (0, 177, 3)  # 0.160 leaves the cut text on the screen
_IN_A_TERMINAL = re.compile(rf"codex-tui/{reading.VERSION}")
_SETTING_FLAGS = ("-c", "--config")
_POLICY = "shell_environment_policy"
_HEADLESS = ("exec", "e", "review", "app-server", "mcp-server")
_ERRANDS = (
    *("agents", "login", "logout", "mcp", "plugin", "remote-control", "completion", "update", "doctor"),
    *("sandbox", "debug", "queue", "archive", "unarchive", "delete", "exec-server", "features", "help"),
)
_ASKING_TIME = 10


class Codex(Agent):
    command = "codex"
    title = "Codex"
    user_agents = ("codex_", "codex-tui/")
    default_urls = ("https://api.openai.com", "https://chatgpt.com")
    retracts_in_a_terminal = True
    stall_limit = 300.0

    def profile(self, request: Request, session: Session) -> Profile:
        return Profile(
            wait=AGENTS_WAIT,
            seal=Seal.OPEN,
            rung=_rung(request),
            retries_connect_forever=True,
            takes_early_headers=False,
            moves_to_http=True,
        )

    def read_session(self, arguments: Sequence[str], environ: Environment) -> Session:
        layers = _layers(arguments, environ)
        base_urls = {key: url for layer in layers for key, url in _base_urls(layer).items()}
        return Session(
            base_urls=base_urls,
            fixed=frozenset(() if _runs_a_model(arguments) else base_urls),
            stall_limits=reading.limits_among({"": _of_its_provider(layers, "stream_idle_timeout_ms")}),
            animates_the_title=_subcommand(arguments) is None,
        )

    def redirect(self, launch: Launch, setting: str, url: str) -> None:
        given = [
            (position, old)
            for position, text in reading.flag_values(launch.command, *_SETTING_FLAGS)
            if (old := _base_urls(_setting(text)).get(setting))
        ]
        for position, old in given:
            launch.command[position] = launch.command[position].replace(old, url)
        if not given:
            _configure(launch, setting, url)

    def restore_for_tools(self, launch: Launch, variables: Mapping[str, str | None]) -> None:
        """Only with `set`: any filter of ours would replace the user's, and let their secrets through."""
        arguments = launch.command[1:]
        if not _runs_a_model(arguments):
            return
        projects = map(reading.toml_in, reading.projects_files(".codex/config.toml", but=()))
        layers = (*_layers(arguments, launch.environment), *projects)
        policies = [reading.section(layer.get(_POLICY)) for layer in layers]
        is_filtered = any(policy.keys() - {"set"} for policy in policies)
        own = {name.lower() for policy in policies for name in reading.section(policy.get("set"))}
        for name, value in _as_settable(variables).items():
            is_secret = value and (is_filtered or "@" in value)  # a password would show among the processes
            if not is_secret and name.lower() not in own:
                _configure(launch, f"{_POLICY}.set.{name}", value)
        _leave_the_shared_server(launch)

    def trial(self, url: str, terminal: bool, work: Path) -> TrialLaunch:
        config = [
            f'openai_base_url = "{url}/v1"',
            'model = "scripted"',
            'cli_auth_credentials_store = "file"',
            "check_for_update_on_startup = false",
            "analytics.enabled = false",
            "features.plugins = false",
            "features.daemon_auto_start = false",  # it would outlive the trial
            f'projects.{_quoted(str(work))}.trust_level = "trusted"',
        ]
        login = {"auth_mode": "apikey", "OPENAI_API_KEY": TRIAL_KEY}
        return TrialLaunch(
            [TRIAL_PROMPT] if terminal else ["exec", "--skip-git-repo-check", TRIAL_PROMPT],
            {},
            {".codex/config.toml": "\n".join(config), ".codex/auth.json": json.dumps(login)},
        )


def _layers(arguments: Sequence[str], environ: Environment) -> list[dict[str, Any]]:
    """Later ones win. A project's file cannot set a base URL."""
    folder = Path(environ.get("CODEX_HOME") or reading.home(environ) / ".codex")
    files = [Path("/etc/codex/config.toml")]
    if not reading.has_flag(arguments, "--ignore-user-config"):
        files.append(folder / "config.toml")
    files += [folder / f"{name}.config.toml" for _, name in reading.flag_values(arguments, "-p", "--profile")]
    settings = (_setting(text) for _, text in reading.flag_values(arguments, *_SETTING_FLAGS))
    return [*map(reading.toml_in, files), *settings]


def _of_its_provider(layers: list[dict[str, Any]], setting: str) -> object:
    def last(*keys: str) -> Any:
        return next(filter(None, (reading.at(layer, *keys) for layer in reversed(layers))), None)

    return last("model_providers", str(last("model_provider")), setting)


def _as_settable(variables: Mapping[str, str | None]) -> dict[str, str]:
    """Nothing can be unset. An empty proxy means none, but an empty SSL_CERT_FILE would mean no roots."""
    # An empty `https_proxy` would also hide the user's `HTTPS_PROXY`.
    names = (name for name in variables if re.fullmatch(r"(?i)(https?|no)_proxy", name))
    proxies = {name: variables.get(name.swapcase()) or "" for name in names}
    return proxies | {name: value for name, value in variables.items() if value is not None}


def _subcommand(arguments: Sequence[str]) -> str | None:
    """None for those that open its terminal interface."""
    return next((word for word in reading.options(arguments) if word in (*_HEADLESS, *_ERRANDS)), None)


def _runs_a_model(arguments: Sequence[str]) -> bool:
    """In this process. Some of the other subcommands refuse `--config`."""
    is_elsewhere = reading.has_flag(
        arguments, "--remote", "daemon", "proxy", "-h", "--help", "-V", "--version"
    )
    return _subcommand(arguments) not in _ERRANDS and not is_elsewhere


def _leave_the_shared_server(launch: Launch) -> None:
    """That server has an earlier session's variables. `--config` leaves it too, but with a warning."""
    if _subcommand(launch.command[1:]) or reading.has_flag(launch.command, "--no-daemon"):
        return
    with suppress(OSError, subprocess.SubprocessError):
        ask = [launch.command[0], "--help"]
        usage = subprocess.run(ask, stdin=subprocess.DEVNULL, capture_output=True, timeout=_ASKING_TIME)
        if b"--no-daemon" in usage.stdout:  # which an older release would refuse
            launch.command.insert(1, "--no-daemon")


def _rung(request: Request) -> Rung | None:
    if request.user_agent.startswith("codex_exec/"):
        return Rung.HELD
    return Rung.RETRACT_TEXT if _is_in_a_terminal(request) else None


def _is_in_a_terminal(request: Request) -> bool:
    headers, agent = request.headers, _IN_A_TERMINAL.match(request.user_agent)
    window = headers.get("x-codex-window-id")
    return bool(
        agent
        and reading.version_in(agent) >= _OLDEST_RETRACTING
        and headers.get("originator") == "codex-tui"
        and "X-Stainless-Lang" not in headers  # every SDK of OpenAI's sends it, and Codex uses none
        and request.api == "responses"
        and window
        and window == reading.at(request.field("client_metadata"), "x-codex-window-id")
    )


def _base_urls(config: dict[str, Any]) -> dict[str, str]:
    found = {"openai_base_url": config.get("openai_base_url")}
    for name, provider in reading.section(config.get("model_providers")).items():
        is_signed = name == "amazon-bedrock" or "aws" in reading.section(provider)  # SigV4 covers the URL
        if not is_signed and "." not in name:  # `--config` has no way to write a name that holds a dot
            found[f"model_providers.{name}.base_url"] = reading.at(provider, "base_url")
    return reading.urls_among(found)


def _setting(text: str) -> dict[str, Any]:
    """As Codex reads `KEY=VALUE`: the value is TOML, or else a string."""
    key, _, value = text.partition("=")
    return reading.toml_table(text) or reading.toml_table(f"{key}={_quoted(value.strip())}")


def _configure(launch: Launch, key: str, value: str) -> None:
    launch.command[1:1] = "--config", f"{key}={_quoted(value)}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
