"""What makes a raw request look like an agent's: its headers, and the fields of its body."""

import json

from unbroken.faults.scripts import APIS

_SESSION = "810c0c0d-cc5d-420c-84ec-2883cd7b530e"
CLAUDE_CODE = (
    {
        "User-Agent": "claude-cli/2.1.358 (external, cli)",
        "X-Claude-Code-Session-Id": _SESSION,
        "X-Stainless-Lang": "js",
        "anthropic-beta": "claude-code-20250219,interleaved-thinking-2025-05-14",
        "x-app": "cli",
    },
    {"metadata": {"user_id": json.dumps({"session_id": _SESSION})}},
)
CODEX_TERMINAL = (
    {"User-Agent": "codex-tui/0.177.3 (Debian)", "originator": "codex-tui", "x-codex-window-id": _SESSION},
    {"client_metadata": {"x-codex-window-id": _SESSION}, "store": False},
)
CODEX_EXEC = ({"User-Agent": "codex_exec/0.177.3 (Debian)"}, {"store": False})


def offering_tools(api):
    """The fields with which a request offers a tool."""
    tools = [{"name": "lookup"}]
    if api == "gemini-code-assist":
        return {"request": APIS[api].request["request"] | {"tools": tools}}
    if api == "interactions":
        return {"tools": [{"type": "function", **tools[0]}]}
    return {"toolConfig": {"tools": tools}} if api == "bedrock-converse" else {"tools": tools}
