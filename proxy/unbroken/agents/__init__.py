"""The agents that the proxy knows. Nothing depends on being listed here, but a listed agent gets more.

`run` imports this before its command starts, so it stays light: no aiohttp, and no dialects.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from unbroken.agents.aider import Aider
from unbroken.agents.base import Agent, Launch, Request, Session
from unbroken.agents.claude import ClaudeCode
from unbroken.agents.codex import Codex
from unbroken.agents.copilot import CopilotCli
from unbroken.agents.gemini import GeminiCli
from unbroken.agents.opencode import Opencode
from unbroken.agents.pi import Pi
from unbroken.agents.qwen import QwenCode
from unbroken.agents.reading import Environment
from unbroken.agents.sdks import profile_of_sdk, within_its_sdk
from unbroken.agents.vibe import MistralVibe
from unbroken.recovery.profile import AGENTS_WAIT, Profile
from unbroken.recovery.rungs import Rung

__all__ = [
    "AGENTS",
    "Agent",
    "Launch",
    "Request",
    "Session",
    "name_of",
    "profile_for",
    "profile_of_sdk",
    "read_session",
    "sender",
    "start",
]

AGENTS: dict[str, Agent] = {
    agent.command: agent
    for agent in (
        ClaudeCode(),
        Codex(),
        GeminiCli(),
        Opencode(),
        Pi(),
        QwenCode(),
        CopilotCli(),
        Aider(),
        MistralVibe(),
    )
}

_NO_SESSION = Session()
_AFTER_THE_NAME = re.compile(r"[/(;]| v?\d")
_LONGEST_NAME = 40


def sender(headers: Mapping[str, str], session: Session = _NO_SESSION) -> Agent | None:
    if session.agent and AGENTS[session.agent].may_have_sent(headers):
        return AGENTS[session.agent]
    return next((agent for agent in AGENTS.values() if agent.sent(headers)), None)


def name_of(headers: Mapping[str, str], session: Session = _NO_SESSION) -> str:
    """A known agent's title. For any other client, the first product in its `User-Agent`: its own text."""
    if agent := sender(headers, session):
        return agent.title
    product = _AFTER_THE_NAME.split(headers.get("User-Agent", "")[:_LONGEST_NAME])[0]
    return "".join(filter(str.isprintable, product)).strip()


def profile_for(request: Request, session: Session = _NO_SESSION) -> Profile:
    agent = sender(request.headers, session)
    if agent is None:
        return profile_of_sdk(request)
    if session.agent != agent.command:  # another program of the same run
        session = _NO_SESSION
    profile = within_its_sdk(agent.profile(request, session), request)
    profile = replace(
        profile,
        counts_only_events=True,
        stall_limit=session.stall_limit(request, agent.stall_limit),
        heeds_servers_pauses=agent.heeds_servers_pauses,
    )
    if not session.prints_at_the_end:
        return profile
    return replace(
        profile, rung=Rung.HELD_WITH_THINKING if profile.rung is Rung.WHOLE_THINKING else Rung.HELD
    )


def read_session(command: Sequence[str], environ: Environment) -> Session:
    agent = AGENTS.get(re.sub(r"(?i)\.(exe|cmd|bat|js)$", "", Path(command[0]).name))
    if agent is None:
        return _NO_SESSION
    return replace(agent.read_session(command[1:], environ), agent=agent.command)


def start(
    session: Session,
    command: Sequence[str],
    *,
    own: Environment,
    environment: Environment,
    wrap: Callable[[str, str], str | None],
    folder: Path,
    wait: float | None,
) -> Launch:
    """How `run` starts a command.

    `own` is the user's environment, and `environment` the one that leads to the proxy. `wrap` takes a base
    URL's name and value, and returns its stand-in, or None to leave it. `wait` is the user's `retry.wait`.
    """
    launch = Launch(list(command), dict(environment), folder)
    if wait is not None and wait > AGENTS_WAIT:
        for agent in [AGENTS[session.agent]] if session.agent else AGENTS.values():  # a script may start any
            agent.outlast(launch, wait)
    if not session.agent:
        return launch
    agent = AGENTS[session.agent]
    for setting, url in session.base_urls.items():
        stand_in = wrap(setting, url) if url and setting not in session.fixed else None
        if stand_in or setting in session.overridden:
            agent.redirect(launch, setting, stand_in or url)
    _settle_variables(agent, launch, session, own)
    return launch


def _settle_variables(agent: Agent, launch: Launch, session: Session, own: Environment) -> None:
    """Ours win over those in the agent's own settings, and its tools get the user's back."""
    names = sorted(name for name in {*own, *launch.environment} if not name.startswith("UNBROKEN_"))
    changed = [name for name in names if own.get(name) != launch.environment.get(name)]
    if contested := {name: launch.environment.get(name, "") for name in changed if name in session.network}:
        agent.insist(launch, contested)
    users = {**own, **session.network}
    agent.restore_for_tools(launch, {name: users.get(name) for name in changed})
