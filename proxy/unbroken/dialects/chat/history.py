"""Removes sealed fragments from a conversation in Chat or Ollama, in every field that holds reasoning."""

from typing import Any

from unbroken.dialects.inline import without_inline_fragments
from unbroken.dialects.jsontext import Json, dig, objects, without
from unbroken.dialects.markers import UNSIGNED_GEMINI_CALL, after_seal, drop_fragments, signature_for


def scrub(messages: list[Json], prefix: str) -> list[Json]:
    kept = []
    for message in messages:
        clean = _assistant(message, prefix) if message.get("role") == "assistant" else message
        if clean == message:
            kept.append(message)
        elif any(without(clean, "role", "name").values()):
            kept.append(clean)
    return kept


def _assistant(message: Json, prefix: str) -> Json:
    clean = dict(message)
    for field in ("reasoning_content", "reasoning", "thinking"):
        if (fresh := after_seal(message.get(field))) is not None:
            clean[field] = fresh
    if details := objects(message.get("reasoning_details")):
        clean["reasoning_details"] = _own_details(_fresh_details(details), prefix)
    if blocks := objects(message.get("thinking_blocks")):  # LiteLLM's, in front of Claude
        clean["thinking_blocks"] = _own_details(drop_fragments(blocks, lambda block: "thinking"), prefix)
    if calls := objects(message.get("tool_calls")):
        clean["tool_calls"] = [_own_call(call, prefix) for call in calls]
    if content := message.get("content"):
        clean["content"] = _fresh_content(content)
    return clean


def _fresh_details(details: list[Json]) -> list[Json]:
    fresh = drop_fragments(details, lambda detail: "summary" if "summary" in detail else "text")
    indexes = [index for detail in fresh if isinstance(index := detail.get("index"), int)]
    if fresh is details or len(indexes) != len(fresh):
        return fresh
    return [{**detail, "index": detail["index"] - min(indexes)} for detail in fresh]


def _own_details(details: list[Json], prefix: str) -> list[Json]:
    """Signed details go back only to their maker, and the unsigned ones among them go with them."""
    own = []
    for detail in details:
        field = next((f for f in ("signature", "data") if detail.get(f)), None)
        if field is None:
            own.append(detail)
        elif (signature := signature_for(prefix, detail[field])) is not None:
            own.append({**detail, field: signature})
        else:
            return []
    return own


def _own_call(call: Json, prefix: str) -> Json:
    google = dig(call, "extra_content", "google")
    if not dig(google, "thought_signature"):
        return call
    signature = signature_for(prefix, google["thought_signature"]) or UNSIGNED_GEMINI_CALL
    extra = {**call["extra_content"], "google": {**google, "thought_signature": signature}}
    return {**call, "extra_content": extra}


def _fresh_content(content: Any) -> Any:
    if isinstance(content, str):
        return without_inline_fragments(content)
    parts = objects(content)
    for position in reversed(range(len(parts))):
        pieces = objects(parts[position].get("thinking"))
        fresh = drop_fragments(pieces, lambda piece: "text")
        if fresh is not pieces:
            before = [part for part in parts[:position] if part.get("type") != "thinking"]
            rest = [{**parts[position], "thinking": fresh}] if fresh else []
            return before + rest + parts[position + 1 :]
    return content
