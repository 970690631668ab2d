"""Gemini's generateContent, as server-sent events or as one JSON array."""

from itertools import groupby
from typing import Any

import msgspec

from unbroken.dialects.base import Dialect, Facts, JsonReader, count_of, text_of
from unbroken.dialects.jsontext import Document, Json, dig, objects, without
from unbroken.dialects.markers import SEALED_TEXT, UNSIGNED_GEMINI_CALL, drop_fragments, signature_for
from unbroken.dialects.wires.array import JsonArray
from unbroken.dialects.wires.base import Wire
from unbroken.dialects.wires.sse import Sse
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
from unbroken.recovery.failures import Problem, Verdict
from unbroken.recovery.policy import Seal
from unbroken.recovery.roles import Envelope, Reader

_PART_FIELDS = {
    "thoughtSignature": METADATA,
    "functionCall": TOOL,
    **dict.fromkeys(("executableCode", "codeExecutionResult", "toolCall", "toolResponse"), PROVIDER_TOOL),
}
_UNFINISHED = (None, "", "FINISH_REASON_UNSPECIFIED")
_STATUSES = {401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED", 404: "NOT_FOUND", 429: "RESOURCE_EXHAUSTED"}


class Content(msgspec.Struct, gc=False):
    parts: list[Json] = []


class Candidate(msgspec.Struct, gc=False, rename="camel"):
    index: int = 0
    content: Content | None = None
    finish_reason: str | None = None
    grounding_metadata: Any = None


class Tokens(msgspec.Struct, gc=False, rename="camel"):
    prompt_token_count: int | None = None
    candidates_token_count: int = 0
    thoughts_token_count: int = 0


class Body(msgspec.Struct, gc=False, rename="camel"):
    candidates: list[Candidate] = []
    prompt_feedback: Json | None = None
    usage_metadata: Tokens | None = None
    response_id: str | None = None
    error: Any = None


class GeminiReader(JsonReader[Body]):
    decoder = msgspec.json.Decoder(Body)
    has_terminal_event = False

    def __init__(self, wire: Wire, prefix: str, candidates: int) -> None:
        super().__init__(wire, prefix)
        self._expected = candidates
        self._finished: set[int] = set()
        self._call_prefixed = False

    def lead_in(self, event: Event) -> str | None:
        parts = (part for c in event.body.candidates if c.content for part in c.content.parts)
        return "".join(text_of(part.get("text")) for part in parts if not part.get("thought")) or None

    def label(self, body: Body) -> int:
        if body.error:
            return ERROR | TERMINAL
        if (tokens := body.usage_metadata) and tokens.prompt_token_count is not None:
            output = tokens.candidates_token_count + tokens.thoughts_token_count
            self.usage = Usage(tokens.prompt_token_count, output)
        if body.prompt_feedback and body.prompt_feedback.get("blockReason"):
            self.complete = True
            return CLOSING
        labels = 0
        for candidate in body.candidates:
            parts = candidate.content.parts if candidate.content else []
            for part in parts:
                labels |= self._part(part)
            if candidate.grounding_metadata:
                labels |= PROVIDER_TOOL
            awaits_execution = candidate.finish_reason == "STOP" and parts and "executableCode" in parts[-1]
            if candidate.finish_reason not in _UNFINISHED and not awaits_execution:
                self._finished.add(candidate.index)
                labels |= CLOSING
            else:
                self._finished.discard(candidate.index)
            self.complete = len(self._finished) >= self._expected
        return labels or (CLOSING if self.complete else PREAMBLE)

    def _part(self, part: Json) -> int:
        labels = 0
        for field, value in part.items():
            if field == "text":
                labels |= (THINKING if part.get("thought") else TEXT) | DELTA if value else 0
            elif field in ("inlineData", "fileData"):
                labels |= TEXT  # even as a thought: it cannot be sealed
            elif field != "thought" and value is not None:
                labels |= _PART_FIELDS.get(field, UNKNOWN)
        if labels & TOOL:
            self._open_tools = {0} if dig(part, "functionCall", "willContinue") else set()
        return labels

    def prefix_signatures(self, payload: Json) -> list[Json]:
        for candidate in objects(payload.get("candidates")):
            for part in objects(dig(candidate, "content", "parts")):
                # A turn's first call needs a signature even if its maker wrote none.
                first_call = "functionCall" in part and not self._call_prefixed
                self._call_prefixed |= first_call
                if first_call or part.get("thoughtSignature"):
                    part["thoughtSignature"] = self.prefix + text_of(part.get("thoughtSignature"))
        return [payload]


def _error_body(problem: Problem) -> Json:
    otherwise = "UNAVAILABLE" if problem.status >= 500 else "INVALID_ARGUMENT"
    status = _STATUSES.get(problem.status, otherwise)
    return {"error": {"code": problem.status, "message": problem.message, "status": status}}


class GeminiEnvelope(Envelope):
    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._in_array = isinstance(wire, JsonArray)
        self._opened = self._splicing = False
        self._keep_id = True
        self._id: str | None = None
        self._thinking: set[int] = set()

    def send(self, event: Event) -> bytes:
        body: Body | None = event.body
        if body is None:
            return event.raw
        # A retry's refusal comes with no seal before it, and in an array of its own.
        reopens = event.labels & ERROR and self._opened and event.raw.lstrip().startswith(b"[")
        self._opened = True
        self._id = self._id or body.response_id
        if event.labels & THINKING:
            self._thinking.update(candidate.index for candidate in body.candidates)
        if self._splicing and self._keep_id:
            return self._wire.encode(self._wire.payload(event.raw) | self._own_id())
        if self._in_array and (self._splicing or reopens):
            return self._wire.encode(self._wire.payload(event.raw))
        return event.raw

    def seal(self, mode: Seal) -> bytes:
        content = {"role": "model", "parts": [{"text": SEALED_TEXT, "thought": True}]}
        ending = {"finishReason": "OTHER"} if mode is Seal.MESSAGE else {}
        candidates = [{"content": content, **ending, "index": index} for index in sorted(self._thinking)]
        out = self._wire.encode({"candidates": candidates, **self._own_id()}) if candidates else b""
        self._thinking.clear()
        self._splicing = True
        self._keep_id = mode is not Seal.MESSAGE
        if not self._keep_id:
            self._id = None
        return out

    def keepalive(self, held: Event | None) -> bytes:
        return b"\n"  # google-genai raises on a comment

    def error(self, problem: Problem) -> bytes:
        event = self._wire.encode(_error_body(problem))
        return b"[" + event[1:] if self._in_array and not self._opened else event

    def _own_id(self) -> Json:
        return {"responseId": self._id} if self._id else {}


class Gemini(Dialect):
    name = "gemini"
    wire: Wire = Sse()
    error_body = staticmethod(_error_body)
    paths = ("(?:/models/{model})?(?::|%3[aA])(?:streamGenerateContent|generateContent|countTokens)",)
    creating_paths = ("/cachedContents",)
    error_names = ((Verdict.QUOTA, ".*perday.*"), (429, "resource_exhausted"), (504, "deadline_exceeded"))

    def key_header(self, path: str) -> str:
        return "x-goog-api-key"

    def inspect(self, request: Document, path: str) -> Facts:
        config = request.get("generationConfig") or request.get("generation_config")
        tools = request.select("tools", b'"mcpServers"', b'"mcp_servers"')
        return Facts(
            streaming=path.endswith("streamGenerateContent"),
            side_effects=any(tool.get("mcpServers") or tool.get("mcp_servers") for tool in tools),
            choices=count_of(dig(config, "candidateCount") or dig(config, "candidate_count")),
            reference=text_of(request.get("cachedContent")) or None,
            offers_tools=request.has("tools"),
        )

    def reader(self, facts: Facts, prefix: str = "") -> Reader:
        return GeminiReader(self.wire, prefix, facts.choices)

    def envelope(self, facts: Facts) -> Envelope:
        return GeminiEnvelope(self.wire)

    def scrub(self, request: Document, prefix: str) -> None:
        request.rewrite("contents", lambda contents: _scrub(contents, prefix))
        request.within("generateContentRequest", lambda inner: self.scrub(inner, prefix))

    def prefix_whole_answer(self, answer: Json, prefix: str) -> list[str]:
        GeminiReader(self.wire, prefix, 1).prefix_signatures(answer)  # it has the shape of a chunk
        return []


class GeminiArray(Gemini):
    name = "gemini-array"
    wire = JsonArray()

    def claims(self, path: str, query: str, body: bytes) -> bool:
        return "streamGenerate" in path and "alt=sse" not in query


def _scrub(contents: list[Json], prefix: str) -> list[Json]:
    kept: list[Json] = []
    for from_model, run in groupby(contents, lambda content: content.get("role") == "model"):
        turn = list(run)
        kept += _scrub_turn(turn, prefix) if from_model else turn
    return kept


def _scrub_turn(contents: list[Json], prefix: str) -> list[Json]:
    """google-genai stores one Content for each chunk, so a fragment spans several."""
    kept = []
    sealed_later = False
    for content in reversed(contents):
        parts = objects(content.get("parts"))
        if sealed_later:
            fresh = [part for part in parts if not part.get("thought")]
        else:
            fresh = drop_fragments(parts, lambda part: "text" if part.get("thought") else None)
            sealed_later = fresh is not parts
        fresh = [_own_signature(part, prefix) for part in fresh]
        if fresh == parts:
            kept.append(content)
        elif fresh:
            kept.append({**content, "parts": fresh})
    return kept[::-1]


def _own_signature(part: Json, prefix: str) -> Json:
    field = next((f for f in ("thoughtSignature", "thought_signature") if part.get(f)), None)
    if field is None:
        return part
    signature = signature_for(prefix, part[field])
    if signature is None and ("functionCall" in part or "function_call" in part):
        signature = UNSIGNED_GEMINI_CALL
    return {**part, field: signature} if signature else without(part, field)
