"""Recognises the coding agents, and picks the defaults that suit a request's client."""

import re

from msgspec.structs import replace

from unbroken.dialects import ANTHROPIC, RESPONSES
from unbroken.dialects.base import text_of
from unbroken.dialects.jsontext import Document, dig
from unbroken.recovery.policy import AGENT_WAIT, HOLD_AUTO, USUAL_WAIT, Policy, Seal
from unbroken.recovery.rungs import Rung
from unbroken.upstreams.headers import Headers
from unbroken.upstreams.outbound import Call

CODEX = ("codex_", "codex-tui/")
DISCARD_OPEN_FRAGMENTS = ("claude-cli/", *CODEX, "opencode/")
"""Agents that drop an unclosed fragment, so that their saved conversations never depend on the proxy."""
CODING_AGENTS = (*DISCARD_OPEN_FRAGMENTS, "GeminiCLI")

# Neither agent documents that it discards cut text, so only what has been tested counts.
OLDEST_CLAUDE_CODE = (2, 1, 200)
OLDEST_CODEX = (0, 177, 3)  # 0.160 leaves the cut text on the screen
_VERSION = r"(\d{1,6})\.(\d{1,6})\.(\d{1,6})"
# Only in a terminal: `claude -p` and the Agent SDK may pass deltas to a program, which keeps both texts.
_CLAUDE_CODE = re.compile(rf"claude-cli/{_VERSION}\S* \(external, cli[,)]")
_CODEX_TERMINAL = re.compile(rf"codex-tui/{_VERSION}")


def with_defaults(policy: Policy, user_agent: str) -> Policy:
    """Fill in what the settings leave to the kind of client."""
    if policy.seal is None:
        discards = user_agent.startswith(DISCARD_OPEN_FRAGMENTS)
        policy = replace(policy, seal=Seal.OPEN if discards else Seal.BLOCK)
    if policy.retry.wait is None:
        wait = AGENT_WAIT if user_agent.startswith(CODING_AGENTS) else USUAL_WAIT
        policy = replace(policy, retry=replace(policy.retry, wait=wait))
    if user_agent.startswith("GeminiCLI"):
        return replace(policy, repeating_client=True)
    if user_agent.startswith("claude-cli/"):
        return replace(policy, impatient_client=True)
    return replace(policy, tireless_client=True) if user_agent.startswith(CODEX) else policy


def choose_rung(call: Call) -> Rung | None:
    """None unless it is a known API under `hold: auto`."""
    if call.policy.hold != HOLD_AUTO or call.document is None:
        return None
    if call.headers.get("User-Agent", "").startswith("codex_exec/"):
        return Rung.HELD
    if call.dialect is ANTHROPIC and _is_claude_code(call.headers, call.document):
        return Rung.RETRACT_MESSAGE
    if call.dialect is RESPONSES and _is_codex_in_a_terminal(call.headers, call.document):
        return Rung.RETRACT_TEXT
    return Rung.LEAD_IN if call.facts.offers_tools else Rung.LIVE


def _is_claude_code(headers: Headers, request: Document) -> bool:
    """Other programs borrow its headers, so the body must name the same session too."""
    agent = _CLAUDE_CODE.match(headers.get("User-Agent", ""))
    session = headers.get("X-Claude-Code-Session-Id")
    return bool(
        agent
        and _version(agent) >= OLDEST_CLAUDE_CODE
        and (headers.get("x-app"), headers.get("X-Stainless-Lang")) == ("cli", "js")
        and "claude-code-" in headers.get("anthropic-beta", "")
        and session
        and session in text_of(dig(request.get("metadata"), "user_id"))
    )


def _is_codex_in_a_terminal(headers: Headers, request: Document) -> bool:
    agent = _CODEX_TERMINAL.match(headers.get("User-Agent", ""))
    window = headers.get("x-codex-window-id")
    return bool(
        agent
        and _version(agent) >= OLDEST_CODEX
        and headers.get("originator") == "codex-tui"
        and "X-Stainless-Lang" not in headers  # every SDK of OpenAI's sends it, and Codex uses none
        and window
        and window == dig(request.get("client_metadata"), "x-codex-window-id")
    )


def _version(agent: re.Match[str]) -> tuple[int, ...]:
    return tuple(map(int, agent.group(1, 2, 3)))
