"""What the proxy can know about an agent. Each agent's file fills in the parts that apply to it."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from unbroken.agents.reading import Environment, flag_values
from unbroken.recovery.failures import Cause
from unbroken.recovery.profile import AGENTS_WAIT, Errors, Profile

TRIAL_PROMPT = "Check the line."
TRIAL_KEY = "fake-key-for-unbroken-doctor"
OUTAGES = Errors(statuses=frozenset({429, *range(500, 600)}), causes=frozenset({Cause.CONNECT}))
"""The remedies for a side call, often to a smaller model, that the agent soon goes on without."""
_LONGEST_MS = 2**31 - 1  # a JavaScript timer above this fires at once


class Request(msgspec.Struct, frozen=True):
    headers: Mapping[str, str]
    """Must ignore the case of names."""
    api: str | None = None
    """The name of its dialect."""
    field: Callable[[str], Any] = lambda _: None
    """Reads a field of its body."""
    model: str = ""
    host: str = ""
    """Of its first upstream."""

    @property
    def user_agent(self) -> str:
        return self.headers.get("User-Agent", "")


class Session(msgspec.Struct, frozen=True, kw_only=True):
    """What `run` learns from an agent's command line and settings, which its requests do not show."""

    agent: str = ""
    """Its command's name. Empty for any other program, and behind `serve`."""
    base_urls: dict[str, str] = {}
    """From its command line and user-level files, by the agent's name for the setting."""
    fixed: frozenset[str] = frozenset()
    """Those of `base_urls` that must get no stand-in: it cannot be passed, or would hide a project's."""
    overridden: frozenset[str] = frozenset()
    """Those of `base_urls` that differ from what its files say, so they must be passed to it."""
    network: dict[str, str] = {}
    """The variables for proxies and certificates that its user-level settings give it."""
    out_of_reach: str = ""
    """Why it could not reach a proxy on loopback, if so. It is then started as it is."""
    prints_at_the_end: bool = False
    is_headless: bool = False
    animates_the_title: bool = False
    """Whether it writes the terminal's title over any other while it works."""
    status_line: dict[str, Any] | None = None
    """The user's setting for one, which may be empty. None if ours cannot stand beside it."""
    fallback_model: str = ""
    """The last of them, as the user wrote it."""
    without_endings: frozenset[str] = frozenset()
    """The models whose servers, the user says, give no sign that an answer is whole."""
    stall_limits: dict[str, float] = {}
    """The user's own for `Profile.stall_limit`: by model, by host, or under "" for the rest."""

    def stall_limit(self, request: Request, usual: float) -> float:
        keys = request.model, request.host, ""
        return next((self.stall_limits[key] for key in keys if key in self.stall_limits), usual)

    def can_leave(self, model: str) -> bool:
        """Whether it has another model to change to. An alias, such as `sonnet`, is a word of the name."""
        last = self.fallback_model.partition("[")[0]
        return bool(last) and last not in (model, *model.split("-"))


class Launch(msgspec.Struct):
    command: list[str]
    environment: dict[str, str]
    folder: Path
    """For files that the agent is given. It lasts as long as the proxy."""

    def replace_value(self, flag: str, new: str) -> None:
        for position, old in list(flag_values(self.command, flag)):
            self.command[position] = self.command[position].removesuffix(old) + new

    def raise_timer(self, variable: str, seconds: float) -> None:
        """For one in milliseconds. The user's 0, for no limit, or a longer time stays."""
        needed, own = min(math.ceil(seconds * 1000), _LONGEST_MS), self.environment.get(variable, "")
        if not own.isdecimal() or 0 < int(own) < needed:
            self.environment[variable] = str(needed)


class TrialLaunch(msgspec.Struct, frozen=True):
    """How `doctor` starts an agent: with a fake key, nothing to ask, and nothing to report home."""

    arguments: list[str]
    environment: dict[str, str]
    files: dict[str, str] = {}
    """By their path in the scratch home."""


class Agent:
    command: str
    title: str
    user_agents: tuple[str, ...] = ()
    """How its `User-Agent` can start."""
    default_urls: tuple[str, ...] = ()
    """Where its model calls go unless it is told otherwise."""
    variables: tuple[str, ...] = ()
    """The shell's variables that tell it otherwise."""
    retracts_in_a_terminal = False
    offers_tools = True
    heeds_servers_pauses = True
    stall_limit = math.inf
    """`Profile.stall_limit`, on its default settings."""
    javascript = False
    """Whether it runs on Node or Bun, which read the proxy variables in their own way."""

    def sent(self, headers: Mapping[str, str]) -> bool:
        return headers.get("User-Agent", "").startswith(self.user_agents)

    def may_have_sent(self, headers: Mapping[str, str]) -> bool:
        """A weaker sign, which counts only when `run` started this agent."""
        return False

    def profile(self, request: Request, session: Session) -> Profile:
        """`session` is empty unless `run` started this agent."""
        return Profile(wait=AGENTS_WAIT)

    def read_session(self, arguments: Sequence[str], environ: Environment) -> Session:
        """A file that cannot be read counts as empty: the agent will say what is wrong with it."""
        return Session()

    def redirect(self, launch: Launch, setting: str, url: str) -> None:
        """Replace one of the session's base URLs for this launch. An empty `url` unsets it."""
        launch.environment[setting] = url

    def insist(self, launch: Launch, variables: Mapping[str, str]) -> None:
        """Make these values win over the session's `network`."""

    def restore_for_tools(self, launch: Launch, variables: Mapping[str, str | None]) -> None:
        """Give the programs that it starts the user's values in place of the launch's. None unsets."""

    def show_notices(self, launch: Launch, session: Session, notice: Path) -> None:
        """Have it show the line that is in that file during a wait, if it has a place for one."""

    def handed_over(self, environ: Environment) -> Iterable[tuple[int, str]]:
        """Each session that its supervisor runs: its pid, and the flags, which that process does not show."""
        return ()

    def outlast(self, launch: Launch, wait: float) -> None:
        """Raise its own time-outs, so that it stays while the proxy waits for `wait` seconds."""

    def trial(self, url: str, terminal: bool, work: Path) -> TrialLaunch:
        raise NotImplementedError
