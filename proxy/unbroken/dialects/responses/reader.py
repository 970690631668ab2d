from typing import Any

import msgspec

from unbroken.dialects.base import JsonReader, text_of
from unbroken.dialects.jsontext import Json, dig, objects
from unbroken.dialects.wires.base import Wire
from unbroken.recovery.events import (
    CLOSING,
    DELTA,
    ERROR,
    KEEPALIVE,
    METADATA,
    PREAMBLE,
    PROVIDER_TOOL,
    TERMINAL,
    TEXT,
    THINKING,
    TOOL,
    UNKNOWN,
    Event,
    Usage,
)


def _table(prefix: str, rows: dict[int, str]) -> dict[str, int]:
    return {prefix + name: label for label, names in rows.items() for name in names.split()}


ITEMS = _table(
    "",
    {
        THINKING: "reasoning",
        TEXT: "message",
        METADATA: "compaction configuration_update reasoning_deadline current_time_reminder additional_tools",
        TOOL: "function_call custom_tool_call computer_call local_shell_call apply_patch_call "
        "mcp_approval_request",
        PROVIDER_TOOL: "web_search_call file_search_call code_interpreter_call image_generation_call "
        "mcp_call mcp_list_tools program program_output clock_call shell_call_output tool_search_output",
    },
)
# Any other event has the label of its item.
EVENTS = _table(
    "response.",
    {
        TEXT | DELTA: "output_text.delta refusal.delta audio.delta audio.transcript.delta",
        TEXT: "output_text.annotation.added",
        TEXT | CLOSING: "output_text.done refusal.done audio.done audio.transcript.done",
        THINKING | DELTA: "reasoning_summary_text.delta reasoning_text.delta reasoning.delta",
        THINKING: "reasoning_summary_text.done reasoning_summary_part.done reasoning_text.done "
        "reasoning_part.done reasoning.done",
        PREAMBLE: "created queued in_progress reasoning_summary_part.added reasoning_part.added",
        METADATA: "compaction.compacting",
        TOOL: "function_call_arguments.delta function_call_arguments.done",
        ERROR | TERMINAL: "failed",
    },
) | {"keepalive": KEEPALIVE, "error": ERROR}
_WHEN_DONE = {THINKING: METADATA, TEXT: TEXT | CLOSING}


class Item(msgspec.Struct, gc=False):
    type: str = ""
    id: str | None = None
    environment: Any = None
    execution: Any = None
    phase: Any = None


class Part(msgspec.Struct, gc=False):
    type: str = ""
    text: str | None = None


class Response(msgspec.Struct, gc=False):
    id: str | None = None
    model: Any = None
    created_at: Any = None
    usage: Usage | None = None


class Body(msgspec.Struct, gc=False):
    type: str = ""
    sequence_number: int | None = None
    output_index: int | None = None
    item_id: str | None = None
    summary_index: int | None = None
    content_index: int | None = None
    delta: Any = None
    item: Item | None = None
    part: Part | None = None
    response: Response | None = None
    error: Any = None

    @property
    def key(self) -> int | str | None:
        """Names the item. Copilot changes ids between events, and llama.cpp sends no index."""
        if self.output_index is not None:
            return self.output_index
        return self.item.id if self.item else self.item_id


def item_label(item: Item) -> int:
    if item.type == "shell_call":
        return TOOL if dig(item.environment, "type") in (None, "local") else PROVIDER_TOOL
    if item.type == "tool_search_call":
        return TOOL if item.execution == "client" else PROVIDER_TOOL
    return ITEMS.get(item.type) or (PROVIDER_TOOL if item.type.startswith("video_") else UNKNOWN)


class ResponseReader(JsonReader[Body]):
    decoder = msgspec.json.Decoder(Body)

    def __init__(self, wire: Wire, prefix: str) -> None:
        super().__init__(wire, prefix)
        self._open: dict[int | str | None, int] = {}
        self._final_answer = False

    def words(self, event: Event) -> str | None:
        return text_of(event.body.delta) if event.body.type == "response.output_text.delta" else None

    def lead_in(self, event: Event) -> str | None:
        return None if self._final_answer else self.words(event)

    def label(self, body: Body) -> int:
        if label := EVENTS.get(body.type):
            return PREAMBLE if label & DELTA and not body.delta else label
        match body.type:
            case "response.output_item.added" if body.item:
                label = self._open[body.key] = item_label(body.item)
                self.thinking_open = label == THINKING
                self._final_answer = body.item.phase == "final_answer"  # no call follows one
                if label == TOOL:
                    self._open_tools.add(body.key)
                return PREAMBLE if label in (THINKING, TEXT) else label
            case "response.output_item.done" if body.item:
                self._open.pop(body.key, None)
                self._open_tools.discard(body.key)
                label = item_label(body.item)
                self.thinking_open &= label != THINKING
                return _WHEN_DONE.get(label, label)
            case "response.content_part.added" | "response.content_part.done" if body.part:
                if body.type.endswith("added") and not body.part.text:
                    return PREAMBLE
                if body.part.type == "reasoning_text":
                    return THINKING
                return TEXT if body.type.endswith("added") else TEXT | CLOSING
            case "response.completed" | "response.incomplete":
                self.complete = True
                self.usage = body.response.usage if body.response else None
                return TERMINAL
        if body.error and not body.type:
            return ERROR | TERMINAL
        label = self._open.get(body.key, UNKNOWN)
        return label if label in (TOOL, PROVIDER_TOOL) else UNKNOWN

    def prefix_signatures(self, payload: Json) -> list[Json]:
        prefix_items(
            objects([payload.get("item")]) + objects(dig(payload, "response", "output")), self.prefix
        )
        return [payload]


def prefix_items(items: list[Json], prefix: str) -> None:
    for item in items:
        if item.get("type") in ("reasoning", "compaction"):
            item["encrypted_content"] = prefix + text_of(item.get("encrypted_content"))
