from typing import Any, Literal

import msgspec

from unbroken.dialects.base import JsonReader, SomeText, text_of
from unbroken.dialects.jsontext import Json, dig, loads, objects
from unbroken.dialects.wires.base import Wire
from unbroken.recovery.events import (
    CLOSING,
    DELTA,
    ERROR,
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

_FAILED = frozenset({"error", "insufficient_system_resource", "network_error", "abort"})
_MOST_CHECKED = 1 << 24  # of tool arguments; with more, only a finish reason completes the stream


class Delta(msgspec.Struct, gc=False):
    role: Any = None
    content: str | list[Json] | None = None
    reasoning_content: Any = None
    reasoning: Any = None
    reasoning_details: list[Json] | None = None
    refusal: Any = None
    annotations: Any = None
    audio: Any = None
    images: Any = None
    tool_calls: list[Json] | None = None
    function_call: Json | None = None
    executed_tools: Any = None


class Choice(msgspec.Struct, gc=False):
    index: int | None = 0
    delta: Delta | None = None
    finish_reason: str | None = None
    error: Any = None


class Tokens(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class Body(msgspec.Struct, gc=False):
    choices: list[Choice] | None = None
    usage: Tokens | None = None
    error: Any = None
    code: Any = None
    message: Any = None


class OnlyText(msgspec.Struct, gc=False):
    content: SomeText
    reasoning_content: None = None
    reasoning: None = None
    reasoning_details: None = None
    refusal: None = None
    annotations: None = None
    audio: None = None
    images: None = None
    tool_calls: None = None
    function_call: None = None
    executed_tools: None = None


class TextChoice(msgspec.Struct, gc=False):
    delta: OnlyText
    index: Literal[0] = 0
    finish_reason: None = None


class TextChunk(msgspec.Struct, gc=False):
    choices: tuple[TextChoice]
    usage: None = None
    error: None = None


class ChatReader(JsonReader[Body]):
    decoder = msgspec.json.Decoder(Body)
    _text_chunks = msgspec.json.Decoder(TextChunk)

    def __init__(self, wire: Wire, prefix: str, choices: int) -> None:
        super().__init__(wire, prefix)
        self._expected = choices
        self.text_decoder = self._text_chunks if choices == 1 else None
        self._running: set[int | None] = set()
        self._finished: set[int | None] = set()
        self._arguments: dict[tuple[int | None, str], list[str]] = {}
        self._answered = False
        self._room = _MOST_CHECKED

    def words(self, event: Event) -> str | None:
        contents = (choice.delta.content for choice in event.body.choices if choice.delta)
        return "".join(text_in(content or "") for content in contents) or None

    def label(self, body: Body) -> int:
        if body.error:
            return ERROR | TERMINAL
        if body.usage:
            self.usage = Usage(body.usage.prompt_tokens, body.usage.completion_tokens)
        if body.choices is None and not body.usage:
            return ERROR | TERMINAL if body.code and body.message else UNKNOWN  # vLLM's errors are flat
        labels = 0
        for choice in body.choices or ():
            said = self._delta(choice.delta, choice.index) if choice.delta else 0
            labels |= said
            if choice.finish_reason:
                labels |= self._finish(choice)
            elif choice.index not in self._running and (
                said & (TOOL | DELTA) or choice.index not in self._finished
            ):
                # Some gateways finish after each tool call, so a finish stands only until more output comes.
                self._running.add(choice.index)
                self.complete = False
        if labels & TEXT:
            self._answered = True
        return labels or (CLOSING if self._finished else PREAMBLE)

    def label_done(self) -> int:
        all_finished = self._finished and not self._running
        answered = (self._answered or self._arguments) and self._room > 0
        if all_finished or (answered and all(map(_is_whole_json, self._arguments.values()))):
            self.complete = True
        return super().label_done() | TERMINAL

    def _delta(self, delta: Delta, choice: int | None) -> int:
        labels = 0
        if content := delta.content:
            labels = TEXT | DELTA if isinstance(content, str) else _parts(content)
        if delta.reasoning_content or delta.reasoning:
            labels |= THINKING | DELTA
        if delta.reasoning_details:
            labels |= _details(delta.reasoning_details)
        if delta.refusal or delta.annotations or delta.audio or delta.images:
            labels |= TEXT
        if delta.tool_calls or delta.function_call:
            labels |= TOOL
            self._open_tools.add(choice)  # nothing but its choice's finish ends a call
            for call in delta.tool_calls or [{"function": delta.function_call}]:
                piece = text_of(dig(call, "function", "arguments"))
                self._room -= len(piece) + 64
                if self._room > 0:
                    self._arguments.setdefault((choice, str(call.get("index"))), []).append(piece)
        if delta.executed_tools:
            labels |= PROVIDER_TOOL
        return labels

    def _finish(self, choice: Choice) -> int:
        if choice.error or choice.finish_reason in _FAILED:
            self.complete = False
            return ERROR | TERMINAL
        self._running.discard(choice.index)
        self._open_tools.discard(choice.index)
        self._finished.add(choice.index)
        self.complete = not self._running and len(self._finished) >= self._expected
        return CLOSING

    def prefix_signatures(self, payload: Json) -> list[Json]:
        prefix_choices(payload, "delta", self.prefix)
        return [payload]


def prefix_choices(payload: Json, key: str, prefix: str) -> None:
    for choice in objects(payload.get("choices")):
        holders = [dig(call, "extra_content", "google") for call in objects(dig(choice, key, "tool_calls"))]
        for holder in objects(holders) + objects(dig(choice, key, "reasoning_details")):
            for field in ("signature", "data", "thought_signature"):
                if text_of(holder.get(field)):
                    holder[field] = prefix + holder[field]


def text_in(content: str | list[Json]) -> str:
    if isinstance(content, str):
        return content
    return "".join(text for part in content if isinstance(text := part.get("text"), str))


def _parts(parts: list[Json]) -> int:
    labels = 0
    for part in parts:
        if part.get("type") == "thinking":
            labels |= THINKING | DELTA if part.get("thinking") else 0
        elif part.get("type") != "text" or part.get("text"):
            labels |= TEXT | DELTA
    return labels


def _details(details: list[Json]) -> int:
    labels = 0
    for detail in details:
        if detail.get("text") or detail.get("summary"):
            labels |= THINKING | DELTA
        if detail.get("signature") or detail.get("data"):
            labels |= METADATA
    return labels


def _is_whole_json(pieces: list[str]) -> bool:
    try:
        loads("".join(pieces).encode())
    except ValueError:
        return False
    return True
