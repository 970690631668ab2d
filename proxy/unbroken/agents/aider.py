import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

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
from unbroken.recovery.profile import AGENTS_WAIT, Errors, Profile

_BASE_URL = re.compile(r"\w+_API_BASE|(OPENAI|ANTHROPIC)_BASE_URL")  # LiteLLM has one for each provider
_FLAG, _FLAGS_VARIABLE = "--openai-api-base", "AIDER_OPENAI_API_BASE"
_LAST_FILE = "AIDER_ENV_FILE"


class Aider(Agent):
    command = "aider"
    title = "aider"
    offers_tools = False
    heeds_servers_pauses = False

    def sent(self, headers: Mapping[str, str]) -> bool:
        """It names itself only to OpenRouter."""
        return headers.get("X-Title") == "Aider"

    def may_have_sent(self, headers: Mapping[str, str]) -> bool:
        return headers.get("User-Agent", "").startswith(("litellm/", "OpenAI/Python", "AzureOpenAI/Python"))

    def profile(self, request: Request, session: Session) -> Profile:
        # It asks its weak model for a commit's message or a summary, and its main one if that fails.
        messages = reading.listed(request.field("messages") or request.field("contents"))
        is_a_side_call = len(messages) in (1, 2) and not request.field("stream")
        return Profile(
            wait=AGENTS_WAIT,
            own_remedies=OUTAGES if is_a_side_call else Errors(),
            acts_on_think_tags=True,  # unless its list of models names the tag
        )

    def read_session(self, arguments: Sequence[str], environ: Environment) -> Session:
        """Each `.env` wins over the shell: the user's, then a project's, then one that is named."""
        home = reading.home(environ)
        own_files = home / ".env", home / ".aider.conf.yml"
        dotenv = reading.dotenv_in(own_files[0])
        options = reading.dotenv_in(own_files[1])  # its `key: value` lines read the same way
        files = reading.projects_files(".env", ".aider.conf.yml", but=own_files, arguments=arguments)
        given = (Path(file) for _, file in reading.flag_values(arguments, "-c", "--config"))
        projects = reading.dotenv_in(*files, *given)
        variables = {_FLAGS_VARIABLE: options.get(_FLAG[2:]), **environ, **dotenv}
        base_urls = reading.urls_among(reading.only(variables, filter(_BASE_URL.fullmatch, variables)))
        is_last_file_taken = (
            reading.has_flag(arguments, "--env-file")
            or _LAST_FILE in {*variables, *projects}
            or "env-file" in {*options, *projects}
            or _needs_the_roots_dotenv_last(files)
        )
        by_projects = {*projects, *[_FLAGS_VARIABLE] * (_FLAG[2:] in projects)}
        by_files = (base_urls.keys() - environ.keys()) | dotenv.keys()
        timeout = reading.flag_value(arguments, "--timeout") or variables.get("AIDER_TIMEOUT")
        return Session(
            stall_limits=reading.limits_among({"": timeout or options.get("timeout")}, unit=1),
            base_urls=base_urls | reading.urls_among({_FLAG: reading.flag_value(arguments, _FLAG)}),
            fixed=frozenset(base_urls.keys() & by_projects.union(by_files if is_last_file_taken else ())),
            network={} if is_last_file_taken else reading.network_among(dotenv, unless_in=projects),
        )

    def redirect(self, launch: Launch, setting: str, url: str) -> None:
        dotenv = reading.dotenv_in(reading.home(launch.environment) / ".env")
        if setting == _FLAG:
            launch.replace_value(_FLAG, url)
        elif setting in launch.environment and setting not in dotenv:
            super().redirect(launch, setting, url)
        else:
            self.insist(launch, {setting: url})

    def insist(self, launch: Launch, variables: Mapping[str, str]) -> None:
        file = launch.folder / "aider.env"
        with file.open("a", encoding="utf-8") as lines:
            lines.writelines(f"{name}='{value}'\n" for name, value in variables.items())
        launch.environment[_LAST_FILE] = str(file)

    def trial(self, url: str, terminal: bool, work: Path) -> TrialLaunch:
        errands = ("analytics", "check-update", "show-release-notes", "show-model-warnings", "git", "pretty")
        return TrialLaunch(
            [
                *(f"--no-{errand}" for errand in errands),
                "--model",
                "openai/gpt-4o",
                "--message",
                TRIAL_PROMPT,
            ],
            {
                "OPENAI_API_BASE": f"{url}/v1",
                "OPENAI_API_KEY": TRIAL_KEY,
                "LITELLM_LOCAL_MODEL_COST_MAP": "True",
            },
        )


def _needs_the_roots_dotenv_last(files: Sequence[Path]) -> bool:
    """Unless a last file is named, the `.env` at a repository's root wins over the working folder's."""
    here = Path.cwd()
    root = next((folder for folder in (here, *here.parents) if os.path.exists(folder / ".git")), here)
    return root != here and {root / ".env", here / ".env"} <= {*files}
