"""What we write into conversations. Users store these, so every release must recognise them."""

import re
from collections.abc import Callable
from typing import Any

from unbroken.dialects.jsontext import Json, objects

NEEDLE = b"unbroken"
"""Part of every marker: a request without it needs no parsing."""
SEALED = "unbroken-sealed-v1"
SEALED_TEXT = "\n\n[unbroken: thinking was cut here and restarted]\n\n"
TOMBSTONE = "rs_unbroken_"
ORPHAN = "_unbrokenOrphan"
"""In the id of a Responses item whose reasoning was dropped."""
VIA = "unbrokenVia1"
"""With eight hex digits, names the fallback that made a signature. Twenty characters survive base64."""
NOBODY = VIA + "-nobody-"
"""A prefix that no upstream has, so that all signed thinking is foreign to it. It is never written."""
UNSIGNED_GEMINI_CALL = "skip_thought_signature_validator"

# Clients trim the ends of what they store.
_SEALED_TEXT = re.compile(rf"(?:\A|\n\n){re.escape(SEALED_TEXT.strip())}(?:\n\n|\s*\Z)")
_VIA = re.compile(VIA + "[0-9a-f]{8}")


def after_seal(text: Any) -> str | None:
    """What follows the last sealed fragment in plain reasoning, or None if it has none."""
    if not isinstance(text, str):
        return None
    *fragments, fresh = _SEALED_TEXT.split(text)
    return fresh if fragments else None


def drop_fragments(units: list[Json], field_of: Callable[[Json], str | None]) -> list[Json]:
    """Remove the thinking up to the last seal from a run of parts. `field_of` is None for other parts."""
    for position in reversed(range(len(units))):
        unit = units[position]
        field = field_of(unit)
        if field and (fresh := after_seal(unit.get(field))) is not None:
            rest = [{**unit, field: fresh}] if fresh else []
            return [u for u in units[:position] if not field_of(u)] + rest + units[position + 1 :]
    return units


def maker_of(signature: Any) -> str:
    """The prefix of the upstream that made a signature. The first upstream's is empty."""
    prefix = _VIA.match(signature) if isinstance(signature, str) else None
    return prefix.group() if prefix else ""


def signature_for(prefix: str, signature: Any) -> str | None:
    """A signature as its maker wrote it, if the upstream with `prefix` made it; else None."""
    text = signature if isinstance(signature, str) else ""
    if text == SEALED or maker_of(text) != prefix:
        return None
    return text.replace(prefix, "")


def scrub_turns(messages: list[Json], usable: Callable[[Json, str], Json | None], prefix: str) -> list[Json]:
    """Pass the assistant's content blocks through `usable`, and drop a message that is left with none."""
    kept = []
    for message in messages:
        blocks = objects(message.get("content")) if message.get("role") == "assistant" else []
        clean = [result for block in blocks if (result := usable(block, prefix)) is not None]
        if clean == blocks:
            kept.append(message)
        elif clean:
            kept.append({**message, "content": clean})
    return kept
