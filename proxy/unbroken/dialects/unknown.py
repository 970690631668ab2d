"""Events that no dialect knows. One commits the turn only if it may carry output or a provider's action."""

import re
from typing import Any

from unbroken.dialects.jsontext import Json, dig

_NAMING_FIELDS = ("type", "event_type", "object")
_BOOKKEEPING = re.compile(
    r"metadata|rate_?limit|usage|metrics|timing|heartbeat|keep.?alive|(^|\W)ping$", re.I
)
_ACTION = re.compile(r"call|tool|exec|search|block|item|step|delta|output|content|text", re.I)
_OUTPUT_FIELDS = frozenset(
    [
        "delta",
        "text",
        "content",
        "content_block",
        "part",
        "parts",
        "item",
        "item_id",
        "output",
        "output_index",
        "index",
        "contentBlockIndex",
        "choices",
        "candidates",
        "message",
        "arguments",
        "audio",
        "image",
        "step",
    ]
)
_HEAD_FIELDS = frozenset({*_NAMING_FIELDS, "id", "model", "created", "sequence_number", "system_fingerprint"})


def name_of(payload: Any) -> str:
    """The type of the event or, if that holds a block or an item, of that."""
    if not isinstance(payload, dict):
        return ""
    holders = (*(payload.get(key) for key in ("content_block", "item", "step", "delta")), payload)
    names = (dig(holder, field) for holder in holders for field in _NAMING_FIELDS)
    return next((name for name in names if isinstance(name, str) and name), next(iter(payload), ""))


def is_bookkeeping(payload: Any) -> bool:
    """Whether it is named as such, or holds only numbers. A bare name may announce an action."""
    if not isinstance(payload, dict) or _has_output_field(payload):
        return False
    name, rest = name_of(payload), [value for key, value in payload.items() if key not in _HEAD_FIELDS]
    only_numbers = all(isinstance(value, int | float) for value in rest) and (rest or "type" not in payload)
    return not _ACTION.search(name) and bool(only_numbers or _BOOKKEEPING.search(name))


def _has_output_field(payload: Json) -> bool:
    inner = (value for value in payload.values() if isinstance(value, dict))
    return any(not _OUTPUT_FIELDS.isdisjoint(fields) for fields in (payload, *inner))
