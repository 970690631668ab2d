"""What the tools that a request declares can do at the provider. One that we do not know can do anything.

One table serves every API, since gateways accept each provider's tools in the others' requests.
"""

import re
from collections.abc import Callable, Iterable
from enum import IntEnum

from unbroken.dialects.jsontext import Document, dig


class Reach(IntEnum):
    CLIENT = 0
    """The provider only asks for it."""
    HARMLESS = 1
    """The provider runs it, and a second run costs only money."""
    SIDE_EFFECTS = 2


_ON_THE_CLIENT = """
    function custom function_declarations tool_spec cache_point
    apply_patch bash browser_toolset computer computer_toolset computer_use computer_use_preview
    local_shell memory text_editor wait openrouter:apply_patch
"""
_HARMLESS = """
    web_search web_search_preview web_search_premium browser_search live_search x_search builtin_function
    google_search google_search_retrieval google_maps enterprise_web_search exa_ai_search parallel_ai_search
    web_fetch url_context file_search retrieval document_library nova_grounding
    tool_search tool_search_tool_bm25 tool_search_tool_regex
    advisor clock image_generation video_read
    code_execution nova_code_interpreter programmatic_tool_calling
    openrouter:web_search openrouter:web_fetch openrouter:datetime openrouter:image_generation
"""
_VERSION_AND_UNDERSCORES = re.compile(r"_\d{4}_?\d\d_?\d\d$|_")


def _plain(kind: str) -> str:
    """`web_search_20250305`, `web_search` and `webSearch` are one tool."""
    return _VERSION_AND_UNDERSCORES.sub("", kind).lower()


_REACH = dict.fromkeys(map(_plain, _ON_THE_CLIENT.split()), Reach.CLIENT)
_REACH |= dict.fromkeys(map(_plain, _HARMLESS.split()), Reach.HARMLESS)


def reach_of(tools: Iterable[Document], used_sandbox: Callable[[], bool] = lambda: False) -> Reach:
    """The furthest that any of them reaches. After a `used_sandbox`, an automatic one is not fresh."""
    return max((_reach(tool, used_sandbox) for tool in tools), default=Reach.CLIENT)


def _reach(tool: Document, used_sandbox: Callable[[], bool]) -> Reach:
    match tool.get("type"):
        case "function":
            return Reach.CLIENT
        case "namespace":
            return reach_of(tool.each("tools"), used_sandbox)
        case "tool_search" | "video_read" if tool.get("execution") == "client":
            return Reach.CLIENT
        case "code_interpreter" | "shell":
            return _sandbox(tool, used_sandbox())
        case str(kind):
            return _named(kind)
        case None if "name" in tool or "function" in tool:
            return Reach.CLIENT
    return max((_field(tool, key) for key in tool), default=Reach.CLIENT)


def _named(kind: str) -> Reach:
    return _REACH.get(_plain(kind[:100]), Reach.SIDE_EFFECTS)


def _field(tool: Document, key: str) -> Reach:
    """Gemini and Converse name a tool's kind by its field."""
    reach = _named(str(dig(tool.get(key), "name")) if key == "systemTool" else key)
    return reach if reach and tool.get(key) not in (None, []) else Reach.CLIENT


def _sandbox(tool: Document, used: bool) -> Reach:
    """Only a fresh one with no network leaves nothing behind."""
    place = tool.get("container") or tool.get("environment")
    kind = dig(place, "type")
    if tool.get("type") == "shell" and (place is None or kind == "local"):
        return Reach.CLIENT
    fresh = not used and (place is None or kind in ("auto", "container_auto"))
    offline = dig(place, "network_policy", "type") in (None, "disabled")
    return Reach.HARMLESS if fresh and offline else Reach.SIDE_EFFECTS
