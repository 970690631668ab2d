import json
import math
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from unbroken import leftovers, scripts
from unbroken.agents import reading, status_line
from unbroken.agents.base import (
    TRIAL_KEY,
    TRIAL_PROMPT,
    Agent,
    Launch,
    Request,
    Session,
    TrialLaunch,
)
from unbroken.agents.reading import Environment
from unbroken.config import hosts
from unbroken.recovery.failures import Cause, Verdict
from unbroken.recovery.policy import Seal
from unbroken.recovery.profile import AGENTS_WAIT, Errors, Profile
from unbroken.recovery.rungs import Rung

# It does not document that it discards cut text, so only what has been tested counts.
_OLDEST_RETRACTING = (2, 1, 200)
# `claude -p` and the Agent SDK go by other names. They may pass deltas to a program that keeps both texts.
_IN_A_TERMINAL = re.compile(rf"claude-cli/{reading.VERSION}\S* \(external, cli[,)]")

_IS_BORROWED = re.compile(r"claude-cli/(0\.|\S+$)")  # as by Qwen Code and pi
_BROKEN_STREAMS = frozenset({Cause.EARLY_END, Cause.MALFORMED})

_BASE_URL = "ANTHROPIC_BASE_URL"
_CLOUDS_URLS = tuple(
    f"ANTHROPIC_{cloud}_BASE_URL" for cloud in ("BEDROCK", "BEDROCK_MANTLE", "VERTEX", "FOUNDRY")
)
_PROJECTS_FILES = (".claude/settings.json", ".claude/settings.local.json")
_MANAGED = Path(
    "/Library/Application Support/ClaudeCode" if sys.platform == "darwin" else "/etc/claude-code",
    "managed-settings.json",
)
_GIVEN = "claude-settings.json"
_SERVER_ERRORS = frozenset(range(500, 600))
_LEAVES_FAST_MODE_ON = frozenset({429, 529})
_KEEPALIVE_LIMIT = 600.0
_BYTES_TIMER = "CLAUDE_BYTE_STREAM_IDLE_TIMEOUT_MS"
_EVENTS_TIMER = "CLAUDE_STREAM_IDLE_TIMEOUT_MS"
_SHORTEST_FOR_BYTES = 10.0
_AT_ITS_OWN_HOST = {"api.anthropic.com": 180.0}
_PREFIX = "CLAUDE_CODE_SHELL_PREFIX"
# The command was written for the shell that would have run it: the user's own for the Bash tool, else sh.
_RUN_THE_COMMAND = r"""
case $1 in
    *shell-snapshots/snapshot-zsh-*) kind=zsh ;;
    *shell-snapshots/snapshot-bash-*) kind=bash ;;
    *'\builtin '*) case ${CLAUDE_CODE_SHELL:-$SHELL} in *zsh*) kind=zsh ;; *) kind=bash ;; esac ;;
    *) exec /bin/sh -c "$1" ;;
esac
for shell in "$CLAUDE_CODE_SHELL" "$SHELL"; do
    case ${shell##*/} in *$kind*) exec "$shell" -c "$1" ;; esac
done
exec $kind -c "$1"
"""


class ClaudeCode(Agent):
    command = "claude"
    title = "Claude Code"
    user_agents = ("claude-cli/",)
    default_urls = ("https://api.anthropic.com",)
    variables = (_BASE_URL,)
    retracts_in_a_terminal = True
    stall_limit = 300.0
    javascript = True

    def sent(self, headers: Mapping[str, str]) -> bool:
        is_borrowed = "x-app" in headers and _IS_BORROWED.match(headers.get("User-Agent", ""))
        return super().sent(headers) and not is_borrowed

    def profile(self, request: Request, session: Session) -> Profile:
        # No request shows that it has a fallback model. It changes at any 5xx, and at the third 529.
        statuses = _SERVER_ERRORS if session.can_leave(request.model) else frozenset()
        if request.field("speed") == "fast":
            statuses |= _LEAVES_FAST_MODE_ON
        # At its vendor's host it quits after two error events, so a provider's are better waited out.
        is_at_a_provider = hosts.covers(hosts.built_in(), request.host)
        bad_streams = _BROKEN_STREAMS if is_at_a_provider else _BROKEN_STREAMS | {Cause.IN_BAND}
        return Profile(
            wait=AGENTS_WAIT,
            seal=Seal.OPEN,
            rung=Rung.RETRACT_MESSAGE if _is_in_a_terminal(request) else None,
            # It drops its thinking when a signature is refused, and heals no other history.
            own_remedies=Errors(statuses, frozenset({Verdict.FOREIGN_THINKING})),
            keepalive_limit=_KEEPALIVE_LIMIT,
            repeats_after_reset=True,
            unstreamed_after=bad_streams if _is_its_own(request) else frozenset(),
        )

    def read_session(self, arguments: Sequence[str], environ: Environment) -> Session:
        """The shell comes first, then the user's file, a project's, `--settings`, and the company's."""
        file = _folder(environ) / "settings.json"
        sources = reading.flag_value(arguments, "--setting-sources")
        own = _settings_in(file) if sources is None or "user" in sources else {}
        projects = [*map(_settings_in, reading.projects_files(*_PROJECTS_FILES, but=[file]))]
        given, managed = _given(arguments), _settings_in(_MANAGED)
        variables = _variables(own, given, managed)
        base_urls = reading.only(environ, _CLOUDS_URLS) | reading.only(variables, (_BASE_URL, *_CLOUDS_URLS))

        fixed = set(_variables(*projects, managed))
        if not {**environ, **variables}.get("CLAUDE_CODE_SKIP_BEDROCK_AUTH"):
            fixed |= {name for name in base_urls if "BEDROCK" in name}  # SigV4 covers the URL
        # It takes `--settings` only once. The supervisor of a background session would keep ours too long.
        has_no_room = reading.has_flag(arguments, "--settings", "--bg", "--background")
        if takes_no_settings := has_no_room or _is_a_subcommand(arguments):
            fixed |= {*base_urls, *variables}
        if its_own := fixed.intersection(reading.network_among(_variables(own, *projects, given, managed))):
            # We may not reach its gateway as it does. Only at an intercepted host can we then step aside.
            base_urls = reading.only(environ, [_BASE_URL]) | base_urls
            fixed |= {name for name, url in base_urls.items() if _depends_on(url, its_own)}
        has_another_line = any("statusLine" in each for each in (*projects, managed))
        takes_ours = _has_a_screen(arguments) and not (takes_no_settings or has_another_line)

        here = (_settings_in(Path(name)) for name in _PROJECTS_FILES)
        listed = (reading.listed(each.get("fallbackModel")) for each in (own, *projects, given, managed))
        return Session(
            base_urls=reading.urls_among(base_urls),
            stall_limits=_stall_limits({**environ, **_variables(own, *here, given, managed)}),
            fixed=frozenset(fixed.intersection(base_urls)),
            network=reading.network_among(variables, unless_in=fixed),
            prints_at_the_end=reading.has_flag(arguments, "-p", "--print")
            and not reading.has_flag(arguments, "--include-partial-messages"),
            status_line=reading.section(own.get("statusLine")) if takes_ours else None,
            fallback_model=reading.last_listed(
                [*chain(*listed), reading.flag_value(arguments, "--fallback-model")]
            ),
        )

    def redirect(self, launch: Launch, setting: str, url: str) -> None:
        self.insist(launch, {setting: url or launch.environment.get(setting, "")})

    def insist(self, launch: Launch, variables: Mapping[str, str]) -> None:
        """Its file wins over a variable, and `--settings` over the file."""
        file = launch.folder / _GIVEN  # not inline, since the proxy's URL holds a password
        if not file.exists():
            if sys.platform != "win32" and not reading.has_flag(launch.command, "-p", "--print"):
                with suppress(OSError):  # it may go to the background, and be woken with this path
                    file.symlink_to(leftovers.new_file(launch.folder))
            launch.command[1:1] = "--settings", str(file.readlink() if file.is_symlink() else file)
        _give(file, "env", variables)

    def show_notices(self, launch: Launch, session: Session, notice: Path) -> None:
        if session.status_line is None or sys.platform == "win32":
            return
        line = status_line.beside(session.status_line, notice, launch.folder)
        if (file := launch.folder / _GIVEN).exists():
            _give(file, "statusLine", line)
        else:  # a background session is woken with the same flags, and would fail on a file that is gone
            launch.command[1:1] = "--settings", json.dumps({"statusLine": line})

    def handed_over(self, environ: Environment) -> Iterator[tuple[int, str]]:
        roster = _settings_in(_folder(environ) / "daemon/roster.json")
        for worker in reading.section(roster.get("workers")).values():
            if isinstance(pid := reading.at(worker, "pid"), int):
                yield pid, json.dumps(reading.at(worker, "dispatch"), ensure_ascii=False)

    def restore_for_tools(self, launch: Launch, variables: Mapping[str, str | None]) -> None:
        """It gives each command of its Bash tool, its hooks and its MCP servers to this prefix.

        A value that is no longer ours stays: its sandbox and an MCP server's settings set these too.
        """
        script = launch.folder / "claude-tool"
        if not variables or sys.platform == "win32" or _PREFIX in launch.environment:
            return
        lines = [scripts.head() + f"unset {_PREFIX}", 'unbroken_way="$HTTPS_PROXY"']
        our_way = shlex.quote(launch.environment.get("HTTPS_PROXY", ""))
        for name, value in variables.items():
            ours = launch.environment.get(name, "")
            restore = f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}"
            if ours.endswith(".pem"):  # the sandbox's proxy leads to ours, so its tools must trust us
                restore = f'[ "$unbroken_way" != {our_way} ] || {restore}'
            lines.append(f'[ "${name}" != {shlex.quote(ours)} ] || {restore}')
        script.write_bytes(os.fsencode("\n".join(lines) + _RUN_THE_COMMAND))
        script.chmod(0o700)
        # A file system may be mounted `noexec`, and a space may be taken for the end of the path.
        if os.access(script, os.X_OK) and " " not in str(script):
            launch.environment[_PREFIX] = str(script)

    def outlast(self, launch: Launch, wait: float) -> None:
        for timer in (_EVENTS_TIMER, "API_TIMEOUT_MS"):
            launch.raise_timer(timer, wait + _KEEPALIVE_LIMIT)
        # Its limit on a wait for headers, as by an unstreamed call, cannot be raised past 30 minutes.
        launch.environment.setdefault("API_FORCE_IDLE_TIMEOUT", "0")

    def trial(self, url: str, terminal: bool, work: Path) -> TrialLaunch:
        settled = {
            "hasCompletedOnboarding": True,
            "customApiKeyResponses": {"approved": [TRIAL_KEY[-20:]]},
            "projects": {str(work): {"hasTrustDialogAccepted": True}},
        }
        return TrialLaunch(
            [TRIAL_PROMPT, "--permission-mode", "default"] if terminal else ["--print", TRIAL_PROMPT],
            {_BASE_URL: url, "ANTHROPIC_API_KEY": TRIAL_KEY, "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"},
            {".claude.json": json.dumps(settled)},
        )


def _stall_limits(variables: Mapping[str, Any]) -> dict[str, float]:
    """The sooner of its two timers. The one for events can only be raised, and the other then follows it."""
    given = reading.limits_among({name: variables.get(name) for name in (_BYTES_TIMER, _EVENTS_TIMER)})
    limits = {name: seconds for name, seconds in given.items() if seconds < math.inf}  # 0 turns neither off
    if not limits:
        return _AT_ITS_OWN_HOST
    for_events = max(limits.get(_EVENTS_TIMER, 0), ClaudeCode.stall_limit)
    for_bytes = max(limits.get(_BYTES_TIMER, for_events), _SHORTEST_FOR_BYTES)
    return {"": min(for_events, for_bytes)}


def _is_its_own(request: Request) -> bool:
    """Other programs borrow its headers, so the body must name the same session too."""
    session = request.headers.get("X-Claude-Code-Session-Id")
    return bool(session and session in str(reading.at(request.field("metadata"), "user_id")))


def _is_in_a_terminal(request: Request) -> bool:
    headers, agent = request.headers, _IN_A_TERMINAL.match(request.user_agent)
    return bool(
        agent
        and reading.version_in(agent) >= _OLDEST_RETRACTING
        and (headers.get("x-app"), headers.get("X-Stainless-Lang")) == ("cli", "js")
        and "claude-code-" in headers.get("anthropic-beta", "")
        and request.api == "anthropic"
        and _is_its_own(request)
    )


def _has_a_screen(arguments: Sequence[str]) -> bool:
    return os.isatty(1) and not reading.has_flag(arguments, "-p", "--print")


def _is_a_subcommand(arguments: Sequence[str]) -> bool:
    """A first word may name one. Behind a flag of ours, some would be sent to the model as a prompt."""
    return bool(arguments and re.fullmatch(r"[a-z][a-z-]*", arguments[0]))


def _depends_on(url: str, network: Iterable[str]) -> bool:
    """Plain HTTP needs no certificate."""
    return not url.lower().startswith("http://") or any(name.lower().endswith("_proxy") for name in network)


def _folder(environ: Environment) -> Path:
    return Path(environ.get("CLAUDE_CONFIG_DIR") or reading.home(environ) / ".claude")


def _give(file: Path, setting: str, values: Mapping[str, Any]) -> None:
    settings = _settings_in(file)
    file.write_text(json.dumps(settings | {setting: {**settings.get(setting, {}), **values}}))


def _settings_in(path: Path) -> dict[str, Any]:
    """It ignores all of a file that has a comment or a trailing comma."""
    return reading.section(reading.json_value(reading.text_in(path)))


def _given(arguments: Sequence[str]) -> dict[str, Any]:
    """`--settings` takes JSON, or the path of a file."""
    value = reading.flag_value(arguments, "--settings") or "{}"
    return (
        reading.section(reading.json_value(value))
        if value.lstrip().startswith("{")
        else _settings_in(Path(value))
    )


def _variables(*layers: dict[str, Any]) -> dict[str, Any]:
    """Later layers win."""
    return {name: value for layer in layers for name, value in reading.section(layer.get("env")).items()}
