import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from unbroken.agents import reading
from unbroken.agents.base import TRIAL_KEY, TRIAL_PROMPT, Agent, Launch, Request, Session, TrialLaunch
from unbroken.agents.reading import Environment
from unbroken.recovery.policy import Seal
from unbroken.recovery.profile import AGENTS_WAIT, Profile
from unbroken.recovery.rungs import Rung

_USER_AGENT = re.compile(r"(?:^| )pi(?:/\d| \()")  # on Bedrock, the AWS SDK's comes first
_BORROWED = re.compile(r"claude-cli/\S+$|GitHubCopilotChat/")
_SUBCOMMANDS = {"install", "remove", "uninstall", "update", "list", "config", "auth", "mcp"}


class Pi(Agent):
    command = "pi"
    title = "pi"
    heeds_servers_pauses = False
    stall_limit = 300.0
    javascript = True

    def sent(self, headers: Mapping[str, str]) -> bool:
        return bool(_USER_AGENT.search(headers.get("User-Agent", "")))

    def may_have_sent(self, headers: Mapping[str, str]) -> bool:
        """With a subscription's login, it takes the name of that vendor's own agent."""
        return bool(_BORROWED.match(headers.get("User-Agent", "")))

    def profile(self, request: Request, session: Session) -> Profile:
        if request.api in ("anthropic", "bedrock-converse"):
            # It sends a fragment back as text, which voids a signature that is bound to what came before it.
            return Profile(wait=AGENTS_WAIT, rung=Rung.WHOLE_THINKING, repeats_after_reset=True)
        # It drops an unclosed item of Responses, but would send a closed one back with its id.
        seal = Seal.OPEN if request.api == "responses" else Seal.BLOCK
        return Profile(wait=AGENTS_WAIT, seal=seal, gives_up_sockets=True, repeats_after_reset=True)

    def read_session(self, arguments: Sequence[str], environ: Environment) -> Session:
        given = reading.flag_value(arguments, "--agent-dir") or environ.get("PI_CODING_AGENT_DIR")
        folder = Path(os.path.expanduser(given)) if given else reading.home(environ) / ".pi/agent"
        providers = reading.section(reading.jsonc_in(folder / "models.json").get("providers"))
        base_urls = reading.urls_among(
            {name: reading.at(each, "baseUrl") for name, each in providers.items()}
        )
        # A provider's stand-in would also take the place of its models' own URLs.
        of_models = {name: reading.urls_among(_models_urls(name, each)) for name, each in providers.items()}
        base_urls |= {setting: url for urls in of_models.values() for setting, url in urls.items()}
        fixed = {setting for name, urls in of_models.items() if urls for setting in (name, *urls)}
        settings = reading.jsonc_in(folder / "settings.json")
        proxy = settings.get("httpProxy")
        timer = (settings | reading.jsonc_in(Path(".pi/settings.json"))).get("httpIdleTimeoutMs")
        return Session(
            base_urls=base_urls,
            fixed=frozenset(base_urls if _SUBCOMMANDS.intersection(arguments[:1]) else fixed),
            network=reading.network_among(
                dict.fromkeys(("HTTPS_PROXY", "HTTP_PROXY"), proxy), unless_in=environ
            ),
            stall_limits=reading.limits_among({"": timer}),
            prints_at_the_end=reading.has_flag(arguments, "-p", "--print")
            and reading.flag_value(arguments, "--mode") in (None, "text"),
        )

    def redirect(self, launch: Launch, setting: str, url: str) -> None:
        """Only an extension wins over `models.json`."""
        extension = launch.folder / f"unbroken-{len(launch.command)}.js"
        provider = f"{json.dumps(setting)}, {json.dumps({'baseUrl': url})}"
        extension.write_text(f"export default (pi) => pi.registerProvider({provider});\n")
        launch.command[1:1] = "--extension", str(extension)

    def trial(self, url: str, terminal: bool, work: Path) -> TrialLaunch:
        provider = {"baseUrl": f"{url}/v1", "api": "openai-completions", "apiKey": TRIAL_KEY}
        models = {"providers": {"trial": provider | {"models": [{"id": "scripted"}]}}}
        return TrialLaunch(
            ["--model", "trial/scripted", "--print", TRIAL_PROMPT],
            {"PI_OFFLINE": "1", "PI_TELEMETRY": "0"},
            {".pi/agent/models.json": json.dumps(models)},
        )


def _models_urls(name: str, provider: object) -> dict[str, Any]:
    models = reading.listed(reading.at(provider, "models"))
    return {f"{name}/{index}": reading.at(model, "baseUrl") for index, model in enumerate(models)}
