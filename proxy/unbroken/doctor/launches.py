"""How each agent is started for a trial: with a fake key, nothing to ask, and nothing to report home."""

import json
from collections.abc import Callable
from pathlib import Path

import msgspec

PROMPT = "Check the line."
KEY = "fake-key-for-unbroken-doctor"


class Launch(msgspec.Struct, frozen=True):
    arguments: list[str]
    environment: dict[str, str]
    files: dict[str, str] = {}
    """By their path in the scratch home."""


def _claude(url: str, terminal: bool, work: Path) -> Launch:
    settled = {
        "hasCompletedOnboarding": True,
        "customApiKeyResponses": {"approved": [KEY[-20:]]},
        "projects": {str(work): {"hasTrustDialogAccepted": True}},
    }
    return Launch(
        [PROMPT, "--permission-mode", "default"] if terminal else ["--print", PROMPT],
        {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": KEY,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        },
        {".claude.json": json.dumps(settled)},
    )


def _codex(url: str, terminal: bool, work: Path) -> Launch:
    config = [
        f'openai_base_url = "{url}/v1"',
        'model = "scripted"',
        'cli_auth_credentials_store = "file"',
        "check_for_update_on_startup = false",
        "analytics.enabled = false",
        "features.plugins = false",
        "features.daemon_auto_start = false",  # it would outlive the trial
        f'projects.{json.dumps(str(work), ensure_ascii=False)}.trust_level = "trusted"',
    ]
    login = {"auth_mode": "apikey", "OPENAI_API_KEY": KEY}
    return Launch(
        [PROMPT] if terminal else ["exec", "--skip-git-repo-check", PROMPT],
        {},
        {".codex/config.toml": "\n".join(config), ".codex/auth.json": json.dumps(login)},
    )


def _gemini(url: str, terminal: bool, work: Path) -> Launch:
    settings = {
        "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
        "privacy": {"usageStatisticsEnabled": False},
        "security": {"auth": {"selectedType": "gemini-api-key"}, "folderTrust": {"enabled": False}},
    }
    return Launch(
        ["--model", "gemini-2.5-pro", "--prompt", PROMPT],
        {"GOOGLE_GEMINI_BASE_URL": url, "GEMINI_API_KEY": KEY, "GEMINI_CLI_NO_RELAUNCH": "true"},
        {".gemini/settings.json": json.dumps(settings)},
    )


def _opencode(url: str, terminal: bool, work: Path) -> Launch:
    provider = {"options": {"baseURL": f"{url}/v1", "apiKey": KEY}, "models": {"scripted": {}}}
    errands = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")
    return Launch(
        ["run", "--model", "anthropic/scripted", PROMPT],
        {f"OPENCODE_DISABLE_{errand}": "1" for errand in errands},
        {".config/opencode/opencode.json": json.dumps({"provider": {"anthropic": provider}})},
    )


LAUNCHES: dict[str, Callable[[str, bool, Path], Launch]] = {
    "claude": _claude,
    "codex": _codex,
    "gemini": _gemini,
    "opencode": _opencode,
}
RETRACTING = ("claude", "codex")
"""Those whose text the proxy may take back, which it does only in a terminal."""
