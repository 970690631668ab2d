"""Points a command at the proxy, with what more an agent needs that keeps its base URL in a file."""

import json
import subprocess
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from unbroken.config import ConfigError
from unbroken.config.model import BUILT_IN_ROUTES
from unbroken.launch.detours import Detours

CHATGPT = "https://chatgpt.com/backend-api/codex"
SIGNS_ITS_HOST = "amazon-bedrock"  # SigV4 covers the URL, so a detour would void the signature
_ASKING_TIME = 60


class Launch(msgspec.Struct):
    command: list[str]
    environment: dict[str, str]


def point(command: Sequence[str], environ: Mapping[str, str], detours: Detours) -> Launch:
    """Raises `ConfigError`."""
    launch = Launch(list(command), {**environ, **detours.variables(environ)})
    match Path(command[0]).stem:
        case "codex":
            _point_codex(launch, environ, detours)
        case "opencode":
            _point_opencode(launch, environ, detours)
    return launch


def _point_codex(launch: Launch, environ: Mapping[str, str], detours: Detours) -> None:
    """Codex reads no variable, but `--config KEY=VALUE` wins over its files."""
    command = launch.command
    base_urls = {"openai_base_url": ""}
    for file in _codex_files(command, environ):
        base_urls |= codex_base_urls(_read_toml(file))
    given = {}
    for position, setting in _values_of(command, "-c", "--config"):
        for key, url in codex_base_urls(_read_setting(setting)).items():
            base_urls[key], given[key] = url, position
    base_urls["openai_base_url"] = base_urls["openai_base_url"] or codex_default(command, environ)

    added = []
    for key, url in base_urls.items():
        with suppress(ValueError):  # what we cannot stand in front of stays as it is
            name = key.removeprefix("model_providers.").removesuffix("base_url")
            detour = detours.add(name, url)
            if key in given:
                command[given[key]] = command[given[key]].replace(url, detour)
            else:
                added += ["--config", f'{key}="{detour}"']
    command[1:1] = added


def _codex_files(command: Sequence[str], environ: Mapping[str, str]) -> list[Path]:
    """Later ones win."""
    home = Path(environ.get("CODEX_HOME") or Path(environ.get("HOME") or Path.home(), ".codex"))
    own = [] if "--ignore-user-config" in command else [home / "config.toml"]
    profiles = [home / f"{name}.config.toml" for _, name in _values_of(command, "-p", "--profile")]
    return [Path("/etc/codex/config.toml"), *own, *profiles]


def codex_base_urls(config: dict[str, Any]) -> dict[str, str]:
    found = {"openai_base_url": config.get("openai_base_url")}
    for name, provider in _tables(config.get("model_providers")).items():
        # `--config` has no way to write a name that holds a dot.
        if name != SIGNS_ITS_HOST and "aws" not in provider and "." not in name:
            found[f"model_providers.{name}.base_url"] = provider.get("base_url")
    return {key: url for key, url in found.items() if isinstance(url, str)}


def codex_default(command: Sequence[str], environ: Mapping[str, str]) -> str:
    """Where its built-in provider goes depends on the login; with none that we know, we must not guess."""
    api = environ.get("OPENAI_BASE_URL") or BUILT_IN_ROUTES["openai"] + "/v1"
    if environ.get("CODEX_API_KEY") and "exec" in command:
        return api
    status = ask([command[0], "login", "status"], environ)
    login = status.stdout + status.stderr if status else ""
    if "using ChatGPT" in login:
        return CHATGPT
    return api if "API key" in login and "Bedrock" not in login else ""


def _point_opencode(launch: Launch, environ: Mapping[str, str], detours: Detours) -> None:
    """Its files win over the variables, and OPENCODE_CONFIG_CONTENT wins over its files."""
    if not environ.get("ANTHROPIC_BASE_URL"):
        launch.environment["ANTHROPIC_BASE_URL"] += "/v1"  # its SDK, unlike Anthropic's, adds no version
    answer = ask([launch.command[0], "debug", "config"], environ)
    if answer is None:
        return  # the real run will say what is wrong with it
    providers = _tables(_read_object(answer.stdout, "what 'opencode debug config' prints").get("provider"))
    base_urls = {name: provider.get("options", {}).get("baseURL") for name, provider in providers.items()}
    # Google's has no variable. Naming a provider offers its models, so it is named only if it is in use.
    if "google" in providers or environ.get("GOOGLE_GENERATIVE_AI_API_KEY") or environ.get("GEMINI_API_KEY"):
        gemini = environ.get("GOOGLE_GEMINI_BASE_URL") or BUILT_IN_ROUTES["gemini"]
        base_urls["google"] = base_urls.get("google") or f"{gemini.rstrip('/')}/v1beta"

    content = _read_object(environ.get("OPENCODE_CONFIG_CONTENT") or "{}", "OPENCODE_CONFIG_CONTENT")
    for name, url in base_urls.items():
        if url and name != SIGNS_ITS_HOST and "${" not in url:
            with suppress(ValueError):
                detour = detours.add(name, url)
                provider = content.setdefault("provider", {}).setdefault(name, {})
                provider.setdefault("options", {})["baseURL"] = detour
    launch.environment["OPENCODE_CONFIG_CONTENT"] = json.dumps(content)


def ask(command: Sequence[str], environ: Mapping[str, str]) -> subprocess.CompletedProcess[str] | None:
    """An agent knows its own settings best, and this way we never open its credentials."""
    try:
        return subprocess.run(
            command,
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=True,
            timeout=_ASKING_TIME,
        )
    except (OSError, subprocess.SubprocessError):
        return None


def _values_of(command: Sequence[str], short: str, long: str) -> Iterator[tuple[int, str]]:
    """Each value of a flag, with the position of the word that holds it."""
    for position, word in enumerate(command):
        if word == "--":
            return
        if position and command[position - 1] in (short, long):
            yield position, word
        elif word.startswith(f"{long}="):
            yield position, word.removeprefix(f"{long}=")
        elif word.startswith(short) and word != short:
            yield position, word.removeprefix(short).removeprefix("=")


def _tables(section: object) -> dict[str, dict[str, Any]]:
    entries = section.items() if isinstance(section, dict) else ()
    return {name: table for name, table in entries if isinstance(table, dict)}


def _read_toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text(encoding="utf-8"))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise ConfigError(f"{file}: cannot be read for its base URLs: {error}") from None


def _read_setting(setting: str) -> dict[str, Any]:
    """As Codex does: the value is TOML, or else a string."""
    key, _, value = setting.partition("=")
    for text in (setting, f"{key}={json.dumps(value.strip())}"):
        with suppress(tomllib.TOMLDecodeError):
            return tomllib.loads(text)
    return {}


def _read_object(text: str, source: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except msgspec.DecodeError:
        raise ConfigError(f"{source} is not a plain JSON object, so opencode cannot be pointed") from None
