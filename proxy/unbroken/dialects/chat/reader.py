from functools import cache
from typing import Any

import msgspec

from unbroken.dialects.base import Dialect, Facts, JsonReader, text_of
from unbroken.dialects.inline import InlineThinking
from unbroken.dialects.jsontext import Json, dig, is_unfilled, objects, without
from unbroken.dialects.shapes import INDEXES, PIECE, Shape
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
from unbroken.recovery.roles import PieceIn


class Delta(msgspec.Struct, gc=False):
    role: Any = None
    content: str | list[Json] | None = None
    """Once it is labelled, without any inline thinking."""
    thinks_inline: Any = None
    thinking_blocks: list[Json] | None = None
    reasoning_content: Any = None
    reasoning: Any = None
    reasoning_details: list[Json] | None = None
    reasoning_opaque: Any = None
    """Copilot's signature. Its `reasoning_text` has no label, and so waits: a seal would spoil that."""
    context: Any = None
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
    native_finish_reason: Any = None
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
    x_groq: Any = None
    citations: Any = None
    search_results: Any = None


def _chunk_of(**delta: object) -> Shape:
    others = dict.fromkeys(Delta.__struct_fields__) | {
        "content": "",
        "reasoning_content": "",
        "reasoning": "",
    }
    choice = {"index": 0, "delta": without(others, "role") | delta, "finish_reason": None}
    absent = dict.fromkeys(("usage", "error", "x_groq", "citations", "search_results"))
    return Shape({"choices": [choice], **absent}, Body)


@cache
def _words_in(field: str) -> PieceIn:
    return _chunk_of(**{field: PIECE}).piece_in


@cache
def _arguments_of(index: int) -> Shape:
    return _chunk_of(tool_calls=[{"index": index, "id": "", "function": {"name": "", "arguments": PIECE}}])


class ChatReader(JsonReader[Body]):
    decoder = msgspec.json.Decoder(Body)

    def __init__(self, dialect: Dialect, facts: Facts, prefix: str) -> None:
        super().__init__(dialect, facts, prefix)
        self._inline: dict[int | None, InlineThinking] = {}
        self._may_think, self._simply_ends = True, facts.simply_ends
        self._running: set[int | None] = set()
        self._finished: set[int | None] = set()
        self._call_ids: dict[tuple[int | None, str], object] = {}
        self._said = 0  # every label so far

    def words(self, event: Event) -> str | None:
        contents = (choice.delta.content for choice in event.body.choices if choice.delta)
        return "".join(text_in(content or "") for content in contents) or None

    def piece(self, event: Event) -> str | None:
        if event.labels & TEXT:
            return self.words(event)
        deltas = [choice.delta for choice in event.body.choices if choice.delta]
        pieces = [delta.reasoning_content or delta.reasoning or delta.thinks_inline for delta in deltas]
        pieces += [dig(call, "function", "arguments") for delta in deltas for call in _calls(delta)]
        return "".join(map(text_of, pieces)) or None

    def _more_like(self, event: Event) -> PieceIn | None:
        [choice, *others] = event.body.choices
        delta: Delta = choice.delta
        if others or choice.index != 0 or delta.reasoning_details:
            return None
        if event.labels & TEXT:
            return None if self._may_think else _words_in("content")
        if event.labels & THINKING:
            field = "reasoning_content" if delta.reasoning_content else "reasoning"
            return _words_in(field) if getattr(delta, field) else None
        call = _calls(delta)[-1]
        index, function = call.get("index"), call.get("function")
        noted = text_of(dig(function, "name")) or text_of(dig(function, "arguments"))  # see `_note_call`
        if type(index) is not int or index not in INDEXES or not noted:
            return None
        return self._more_arguments(_arguments_of(index), self._call_ids[0, str(index)])

    def read_message(self, message: Json) -> bool:
        for place, choice in enumerate(objects(message.get("choices"))):
            try:
                said = msgspec.convert(choice.get("message") or {}, Delta)
            except msgspec.ValidationError:
                return False
            # Each is a call of its own, even where all have the same id, or none.
            said.tool_calls = [call | {"index": n} for n, call in enumerate(said.tool_calls or ())]
            labels = self._delta(said, place)
            self.ending.labels |= labels
            text = text_in(said.content or "")
            self.ending.answered |= bool(labels & TEXT) and not text.isspace()
            self._note_finish(place, choice.get("finish_reason"), choice.get("native_finish_reason"))
        if dig(message, "x_groq", "error"):
            self.ending.stop("error")
        return "choices" in message

    def label(self, body: Body) -> int:
        if body.error and not (body.choices and is_unfilled(body.error)):
            return CLOSING if self._done else ERROR | TERMINAL  # no client reads on after `[DONE]`
        if body.x_groq and dig(body.x_groq, "error"):
            self.ending.stop("error")
            return CLOSING
        if body.usage:
            self.usage = Usage(body.usage.prompt_tokens, body.usage.completion_tokens)
        if body.choices is None and not body.usage:
            return ERROR | TERMINAL if body.code and body.message else UNKNOWN  # vLLM's errors are flat
        labels = 0
        for choice in body.choices or ():
            said = self._delta(choice.delta, choice.index) if choice.delta else 0
            labels |= said
            if said & (TOOL | DELTA) and choice.index in self._finished:
                self._finishes_early = True
            if choice.finish_reason:
                labels |= self._finish(choice, said)
            elif choice.index not in self._running and (
                said & (TOOL | DELTA) or choice.index not in self._finished
            ):
                # Some gateways finish after each tool call, so a finish stands only until more output comes.
                self._running.add(choice.index)
                self._note_finished(False)
        self._said |= labels
        return labels or (CLOSING if self._finished else PREAMBLE)

    def label_done(self) -> int:
        self.complete |= self._may_be_whole()
        return super().label_done() | TERMINAL

    def note_clean_end(self) -> None:
        self.complete |= self._simply_ends and self._may_be_whole()
        super().note_clean_end()

    def _may_be_whole(self) -> bool:
        all_finished = self._finished and not self._running
        chose_silence = not self._said and self.usage and self.usage.output_tokens
        answered = self._said & TEXT or self._call_ids or chose_silence
        return bool(
            all_finished or (answered and self.ending.calls_are_whole and not self.ending.has_empty_call)
        )

    def _delta(self, delta: Delta, choice: int | None) -> int:
        labels = 0
        if content := delta.content:
            labels = TEXT | DELTA if isinstance(content, str) else _parts(content)
            if self._may_think and isinstance(content, str):
                labels = self._sort_inline(delta, content, choice)
        if delta.reasoning_content or delta.reasoning:
            labels |= THINKING | DELTA
        if delta.reasoning_details:
            labels |= _details(delta.reasoning_details)
        if delta.thinking_blocks:
            labels |= _details(delta.thinking_blocks)
        if delta.refusal or delta.annotations or delta.audio or delta.images:
            labels |= TEXT
        if delta.tool_calls or delta.function_call:
            labels |= TOOL
            self._open[choice] = TOOL  # nothing but its choice's finish ends a call
            for call in _calls(delta):
                self._note_call(call, choice)
        if delta.executed_tools:
            labels |= PROVIDER_TOOL
        if labels & PROVIDER_TOOL:
            self.ending.call(None, "{}")
        return labels

    def _sort_inline(self, delta: Delta, content: str, choice: int | None) -> int:
        inline = self._inline.setdefault(choice, InlineThinking())
        labels, delta.content = inline.take(content)
        delta.thinks_inline = content if labels & THINKING else None
        if inline.past and self._expected == 1:
            self._may_think = False
        return labels

    def _note_finish(self, choice: int | None, reason: object, native_reason: object) -> None:
        self.ending.stop(reason, native_reason)
        if inline := self._inline.get(choice):
            self.ending.answered |= bool(inline.withheld.strip())

    def _note_call(self, call: Json, choice: int | None) -> None:
        """Some servers give parallel calls one index, or none; others give each piece a new id."""
        place, function = (choice, str(call.get("index"))), call.get("function")
        if place not in self._call_ids or (call.get("id") and dig(function, "name")):
            key = (place, str(call.get("id")))
            if key != self._call_ids.get(place):
                self._call_ids[place] = key
                self.ending.call(key)
        piece = text_of(dig(function, "arguments"))
        if dig(function, "name") and piece.lstrip().startswith("{") and self.ending.calls_are_whole:
            self.ending.call(self._call_ids[place])  # whole JSON cannot go on, so this is the next call
        self.ending.add_arguments(self._call_ids[place], piece)
        name = text_of(dig(function, "name") or dig(call, "custom", "name"))
        if name or piece or call.get("id"):  # some gateways put a wholly empty call on a text's chunks
            self.ending.name(self._call_ids[place], name)

    def _finish(self, choice: Choice, said: int) -> int:
        if choice.error:
            self._note_finished(False)
            return ERROR | TERMINAL
        self._note_finish(choice.index, choice.finish_reason, choice.native_finish_reason)
        self._running.discard(choice.index)
        self._open.pop(choice.index, None)
        self._finished.add(choice.index)
        self._note_finished(not self._running and len(self._finished) >= self._expected)
        return self._label_finish(said)

    def prefix_signatures(self, payload: Json) -> list[Json]:
        prefix_choices(payload, "delta", self.prefix)
        return [payload]


def prefix_choices(payload: Json, key: str, prefix: str) -> None:
    for choice in objects(payload.get("choices")):
        holders = [dig(call, "extra_content", "google") for call in objects(dig(choice, key, "tool_calls"))]
        for field in ("reasoning_details", "thinking_blocks"):
            holders += objects(dig(choice, key, field))
        for holder in objects(holders):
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
        if detail.get("text") or detail.get("summary") or detail.get("thinking"):
            labels |= THINKING | DELTA
        if detail.get("signature") or detail.get("data"):
            labels |= METADATA
        if detail.get("type") == "reasoning.server_tool_call":
            labels |= PROVIDER_TOOL
    return labels


def _calls(delta: Delta) -> list[Json]:
    return delta.tool_calls or ([{"function": delta.function_call}] if delta.function_call else [])
