"""What the dialects' requests for the rest of a text have in common."""

from collections.abc import Callable
from typing import Any

from unbroken.dialects.jsontext import Document, Json
from unbroken.recovery.joiner import PROMPT
from unbroken.recovery.roles import Prefill


def _plain_turn(role: str, text: str) -> Json:
    return {"role": role, "content": text}


def append_turns(
    request: Document, key: str, prefill: Prefill, turn: Callable[[str, str], Json] = _plain_turn
) -> None:
    """Add the cut text to the conversation under `key`, and the prompt for its rest if there is one."""
    request.append(key, turn("assistant", prefill.text))
    if prefill.echo:
        request.append(key, turn("user", PROMPT.format(echo=prefill.echo)))


def spend_tokens(request: Document, key: str, prefill: Prefill, above: Any = None) -> None:
    """Keep the whole answer within the client's limit, and the limit `above` what the API demands."""
    limit = request.get(key)
    if isinstance(limit, int) and limit > 0:
        least = above + 1 if isinstance(above, int) else 1
        request.set(key, min(limit, max(limit - prefill.tokens, least)))
