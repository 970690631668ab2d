"""Ollama's native /api/chat and /api/generate."""

from typing import Any

import msgspec

from unbroken.dialects.base import Dialect, Facts, JsonReader, text_of
from unbroken.dialects.continuing import append_turns, spend_tokens
from unbroken.dialects.jsontext import Document, Json, without
from unbroken.dialects.markers import SEALED_TEXT, after_seal
from unbroken.dialects.wires.base import Wire
from unbroken.dialects.wires.ndjson import Ndjson
from unbroken.recovery.events import (
    DELTA,
    ERROR,
    PREAMBLE,
    TERMINAL,
    TEXT,
    THINKING,
    TOOL,
    UNKNOWN,
    Event,
    Usage,
)
from unbroken.recovery.failures import Problem
from unbroken.recovery.policy import Seal
from unbroken.recovery.roles import Envelope, Prefill, Reader


class Message(msgspec.Struct, gc=False):
    content: str | None = None
    thinking: str | None = None
    tool_calls: Any = None
    images: Any = None


class Body(msgspec.Struct, gc=False):
    created_at: Any = None
    message: Message | None = None
    response: str | None = None
    thinking: str | None = None
    done: bool | None = None
    prompt_eval_count: int | None = None
    eval_count: int | None = None
    error: Any = None


class OllamaReader(JsonReader[Body]):
    decoder = msgspec.json.Decoder(Body)

    def words(self, event: Event) -> str | None:
        body: Body = event.body
        return (body.message.content if body.message else body.response) or None

    def label(self, body: Body) -> int:
        if body.error:
            return ERROR | TERMINAL
        message = body.message or Message(body.response, body.thinking)
        labels = UNKNOWN if body.done is None else 0
        if message.thinking:
            labels |= THINKING | DELTA
        if message.content or message.images:
            labels |= TEXT | DELTA
        if message.tool_calls:
            labels |= TOOL
        if body.done:
            self.complete = True
            self.usage = Usage(body.prompt_eval_count, body.eval_count)
            labels |= TERMINAL
        return labels or PREAMBLE


class OllamaEnvelope(Envelope):
    """Lines carry no ids or indexes, so a retry needs no splicing."""

    def __init__(self, wire: Wire, model: str, chat: bool) -> None:
        self._wire = wire
        self._model = model
        self._chat = chat
        self._created_at = "1970-01-01T00:00:00Z"
        self._thinking = False

    def send(self, event: Event) -> bytes:
        message: Message | None = event.body and event.body.message
        if message and (self.text is not None or self._trim):
            text = self._fresh(message.content or "")
            self.text = None if message.images else self.text
            if self._trim:
                line = self._wire.payload(event.raw)
                line["message"] = without(line["message"], "thinking") | {"content": text}
                return self._wire.encode(line)
        if event.labels & THINKING:
            self._thinking = True
            self._created_at = event.body.created_at or self._created_at
        return event.raw

    def seal(self, mode: Seal) -> bytes:
        out = self._line({"thinking": SEALED_TEXT}, done=False) if self._thinking else b""
        self._thinking = False
        return out + self._line({}, done=True, done_reason="interrupted") if mode is Seal.MESSAGE else out

    def keepalive(self, held: Event | None) -> bytes:
        return self._line({}, done=False)  # Ollama's own clients fail on a blank line

    def error(self, problem: Problem) -> bytes:
        return self._wire.encode({"error": problem.message})

    def _line(self, fields: Json, **ending: object) -> bytes:
        said: Json = {"message": {"role": "assistant", "content": "", **fields}}
        if not self._chat:
            said = {"response": "", **fields}
        return self._wire.encode({"model": self._model, "created_at": self._created_at, **said, **ending})


class Ollama(Dialect):
    name = "ollama"
    wire = Ndjson()
    paths = ("/api/chat",)
    _chat = True

    def inspect(self, request: Document, path: str) -> Facts:
        return Facts(
            streaming=request.get("stream") is not False,
            model=text_of(request.get("model")),
            offers_tools=request.has("tools"),
        )

    def reader(self, facts: Facts, prefix: str = "") -> Reader:
        return OllamaReader(self.wire, "")  # nothing is signed

    def envelope(self, facts: Facts) -> Envelope:
        return OllamaEnvelope(self.wire, facts.model, self._chat)

    def error_body(self, problem: Problem) -> Json:
        return {"error": problem.message}

    def scrub(self, request: Document, prefix: str) -> None:
        request.rewrite("messages", _scrub)

    def can_continue(self, request: Document) -> bool:
        return not request.get("format") and request.last_role("messages") not in (None, "assistant")

    def ask_for_rest(self, request: Document, prefill: Prefill, host: str, path: str) -> str:
        append_turns(request, "messages", prefill)
        request.within("options", lambda options: spend_tokens(options, "num_predict", prefill))
        return path


class OllamaGenerate(Ollama):
    name = "ollama-generate"
    paths = ("/api/generate",)
    _chat = False


def _scrub(messages: list[Json]) -> list[Json]:
    kept = []
    for message in messages:
        fresh = after_seal(message.get("thinking")) if message.get("role") == "assistant" else None
        if fresh is None:
            kept.append(message)
        elif fresh or message.get("content") or message.get("tool_calls"):
            kept.append({**message, "thinking": fresh})
    return kept
