"""What the dialects' requests for the rest of a text have in common."""

from collections.abc import Callable
from typing import Any

from unbroken.dialects.jsontext import Document, Json
from unbroken.recovery.roles import Prefill

# In the user's voice, since models refuse a notice that poses as the system's. The words come last and
# bare, since models copy any quotation marks around them.
_PROMPT = (
    "The connection dropped, and your reply was cut off. Please finish it, with no remark on the cut. "
    "Start by repeating its last words exactly, and go on from there. They were:\n\n"
)


def _plain_turn(role: str, text: str) -> Json:
    return {"role": role, "content": text}


def append_turns(
    request: Document, key: str, prefill: Prefill, turn: Callable[[str, str], Json] = _plain_turn
) -> None:
    """Add the cut text to the conversation under `key`, and the prompt for its rest if there is one."""
    request.append(key, turn("assistant", prefill.text))
    if prefill.echo:
        request.append(key, turn("user", _PROMPT + prefill.echo))


def spend_tokens(request: Document, key: str, prefill: Prefill, above: Any = None) -> None:
    """Keep the whole answer within the client's limit, and the limit `above` what the API demands."""
    limit = request.get(key)
    if isinstance(limit, int) and limit > 0:
        least = above + 1 if isinstance(above, int) else 1
        request.set(key, min(limit, max(limit - prefill.tokens, least)))
