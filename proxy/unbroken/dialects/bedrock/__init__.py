"""Amazon Bedrock: Converse, and Invoke, which wraps a model's own events."""

from base64 import b64decode, b64encode
from contextlib import suppress
from typing import Any

import msgspec

from unbroken.dialects.anthropic import Anthropic
from unbroken.dialects.base import Dialect, Facts, JsonReader, text_of
from unbroken.dialects.jsontext import Document, Json, dig, objects, without
from unbroken.dialects.markers import SEALED, scrub_turns, signature_for
from unbroken.dialects.wires.base import Wire
from unbroken.dialects.wires.eventstream import KEEPALIVE_FRAME, ConverseWire, InvokeWire, exception_name
from unbroken.recovery.events import (
    CLOSING,
    DELTA,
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
from unbroken.recovery.verdicts import ErrorNames

_ON_STOP = {THINKING: METADATA, TEXT: CLOSING}
_INVOKE_PATHS = ("/model/{model}/invoke(?:-with-response-stream)?",)


class Block(msgspec.Struct, gc=False):
    index: int = msgspec.field(default=0, name="contentBlockIndex")
    start: Json = {}
    delta: Json = {}


class Tokens(msgspec.Struct, gc=False, rename="camel"):
    input_tokens: int | None = None
    output_tokens: int | None = None


class Metadata(msgspec.Struct, gc=False):
    usage: Tokens | None = None


class Body(msgspec.Struct, gc=False, rename="camel"):
    message_start: Any = None
    content_block_start: Block | None = None
    content_block_delta: Block | None = None
    content_block_stop: Block | None = None
    message_stop: Any = None
    metadata: Metadata | None = None


class ConverseReader(JsonReader[Body]):
    decoder = msgspec.json.Decoder(Body)

    def __init__(self, wire: Wire, prefix: str) -> None:
        super().__init__(wire, prefix)
        self._open: dict[int, int] = {}
        self._unsigned = True
        self._closed_thinking = False

    def lead_in(self, event: Event) -> str | None:
        block: Block | None = event.body.content_block_delta
        return text_of(block and block.delta.get("text")) or None

    def label(self, body: Body) -> int:
        if block := body.content_block_delta:
            return self._delta(block)
        if block := body.content_block_start:
            label = self._open[block.index] = _start_label(block.start)
            if label == TOOL:
                self._open_tools.add(block.index)
            return label
        if block := body.content_block_stop:
            label = self._open.pop(block.index, CLOSING)
            self._open_tools.discard(block.index)
            self.thinking_open, self._closed_thinking = False, label == THINKING
            return _ON_STOP.get(label, label)
        if body.message_stop is not None:
            self.complete = True
            return TERMINAL
        if body.metadata:
            tokens = body.metadata.usage
            self.usage = Usage(tokens.input_tokens, tokens.output_tokens) if tokens else None
            return CLOSING
        return UNKNOWN if body.message_start is None else PREAMBLE

    def _delta(self, block: Block) -> int:
        delta = block.delta
        if "reasoningContent" in delta:
            self._open[block.index] = THINKING
            self.thinking_open = True
            if dig(delta, "reasoningContent", "text") is None:
                return METADATA
            return THINKING | DELTA if delta["reasoningContent"]["text"] else PREAMBLE
        if "text" in delta or "citation" in delta or "image" in delta:
            self._open[block.index] = TEXT
            return PREAMBLE if delta == {"text": ""} else TEXT | DELTA
        label = self._open.get(block.index, UNKNOWN)
        return label if label in (TOOL, PROVIDER_TOOL) else UNKNOWN

    def prefix_signatures(self, payload: Json) -> list[Json]:
        reasoning = dig(payload, "contentBlockDelta", "delta", "reasoningContent")
        for field in ("signature", "redactedContent"):
            if dig(reasoning, field) is not None:
                reasoning[field] = self.prefix + text_of(reasoning[field])
                self._unsigned = False
        if "contentBlockStop" in payload and self._closed_thinking:
            unsigned, self._unsigned = self._unsigned, True
            if unsigned:
                index = payload["contentBlockStop"].get("contentBlockIndex", 0)
                return [_signature_delta(index, self.prefix), payload]
        return [payload]


def _signature_delta(index: int, signature: str) -> Json:
    delta = {"reasoningContent": {"signature": signature}}
    return {"contentBlockDelta": {"contentBlockIndex": index, "delta": delta}}


def _start_label(start: Json) -> int:
    if "toolUse" in start:
        return PROVIDER_TOOL if dig(start, "toolUse", "type") == "server_tool_use" else TOOL
    if "toolResult" in start:
        return PROVIDER_TOOL
    return (TEXT if "image" in start else UNKNOWN) if start else PREAMBLE


class BedrockEnvelope(Envelope):
    """Passes events on as they are, which is all that a stream with no thinking of its own needs."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire

    def send(self, event: Event) -> bytes:
        return event.raw

    def seal(self, mode: Seal) -> bytes:
        return b""

    def keepalive(self, held: Event | None) -> bytes:
        return KEEPALIVE_FRAME

    def error(self, problem: Problem) -> bytes:
        return self._wire.encode_error({"message": problem.message}, problem.status)


class ConverseEnvelope(BedrockEnvelope):
    def __init__(self, wire: Wire) -> None:
        super().__init__(wire)
        self._open: dict[int, bool] = {}  # the client's open blocks, and whether each is thinking
        self._next_index = 0
        self._shift: int | None = None

    def send(self, event: Event) -> bytes:
        body: Body | None = event.body
        if body is None:
            return event.raw
        block = body.content_block_delta or body.content_block_start or body.content_block_stop
        if block is None:
            return b"" if self._shift is not None and body.message_start is not None else event.raw
        index = block.index + (self._shift or 0)
        self._next_index = max(self._next_index, index + 1)
        if body.content_block_stop:
            self._open.pop(index, None)
        else:
            self._open[index] = "reasoningContent" in block.delta
        if not self._shift:
            return event.raw
        return b"".join(
            self._wire.encode(
                {name: {**fields, "contentBlockIndex": index} for name, fields in payload.items()}
            )
            for payload in self._wire.payloads(event.raw)
        )

    def seal(self, mode: Seal) -> bytes:
        events: list[Json] = []
        for index, thinking in () if mode is Seal.OPEN else self._open.items():
            if thinking:
                events.append(_signature_delta(index, SEALED))
            events.append({"contentBlockStop": {"contentBlockIndex": index}})
        self._open.clear()
        self._shift = self._next_index
        if mode is Seal.MESSAGE:
            events.append({"messageStop": {"stopReason": "interrupted"}})
            self._shift, self._next_index = None, 0
        return b"".join(map(self._wire.encode, events))


class _Bedrock(Dialect):
    error_names: ErrorNames = (
        (Verdict.TRANSIENT, "modelstreamerrorexception"),  # even under its status, 424
        (429, "throttlingexception"),
        (500, "internalserverexception modelstreamerrorexception"),
        (503, "serviceunavailableexception"),
        (504, "modeltimeoutexception"),
    )

    def key_header(self, path: str) -> str:
        return "Authorization"

    def error_body(self, problem: Problem) -> Json:
        return {"message": problem.message}

    def error_response(self, problem: Problem) -> tuple[dict[str, str], bytes]:
        headers, body = super().error_response(problem)
        name = exception_name(problem.status)
        return {**headers, "x-amzn-errortype": name[0].upper() + name[1:]}, body


class Converse(_Bedrock):
    name = "bedrock-converse"
    wire = ConverseWire()
    paths = ("/model/{model}/(?:converse|converse-stream|count-tokens)",)

    def may_hold_markers(self, path: str, body: bytes) -> bool:
        return "/count-tokens" in path or super().may_hold_markers(path, body)  # which can take base64

    def inspect(self, request: Document, path: str) -> Facts:
        stored_prompt = "prompt/" in path or "prompt%2F" in path
        extra = request.get("additionalModelRequestFields")
        acts = stored_prompt or bool(dig(extra, "mcp_servers") or dig(extra, "container"))
        return Facts(path.endswith("-stream"), side_effects=acts, offers_tools=request.has("toolConfig"))

    def reader(self, facts: Facts, prefix: str = "") -> Reader:
        return ConverseReader(self.wire, prefix)

    def envelope(self, facts: Facts) -> Envelope:
        return ConverseEnvelope(self.wire)

    def scrub(self, request: Document, prefix: str) -> None:
        request.rewrite(
            "messages", lambda messages: scrub_turns(messages, lambda block: _usable(block, prefix))
        )
        request.within("input", lambda counted: self._scrub_counted(counted, prefix))

    def _scrub_counted(self, counted: Document, prefix: str) -> None:
        counted.within("converse", lambda inner: self.scrub(inner, prefix))
        counted.within("invokeModel", lambda inner: _scrub_encoded(inner, prefix))

    def prefix_whole_answer(self, answer: Json, prefix: str) -> list[str]:
        for block in objects(dig(answer, "output", "message", "content")):
            for reasoning in objects([block.get("reasoningContent")]):
                [holder, *_] = objects([reasoning.get("reasoningText"), reasoning])
                field = "redactedContent" if holder is reasoning else "signature"
                holder[field] = prefix + text_of(holder.get(field))
        return []


def _scrub_encoded(request: Document, prefix: str) -> None:
    """CountTokens takes an Invoke request in base64."""
    with suppress(ValueError):
        if inner := Document.parse(b64decode(text_of(request.get("body")))):
            Anthropic().scrub(inner, prefix)
            if inner.edited:
                request.set("body", b64encode(inner.encode()).decode())


def _usable(block: Json, prefix: str) -> Json | None:
    reasoning = block.get("reasoningContent")
    if not isinstance(reasoning, dict):
        return block
    [text] = objects([reasoning.get("reasoningText")]) or [{}]
    signature = signature_for(prefix, reasoning.get("redactedContent") or text.get("signature"))
    if signature is None:
        return None
    if not prefix:
        return block
    own_text = {**text, "signature": signature} if signature else without(text, "signature")
    restored = {"reasoningText": own_text} if text else {"redactedContent": signature}
    return {**block, "reasoningContent": restored}


class InvokeAnthropic(_Bedrock, Anthropic):
    name = "bedrock-anthropic"
    wire = InvokeWire()
    paths, creating_paths = _INVOKE_PATHS, ()

    def claims(self, path: str, query: str, body: bytes) -> bool:
        return b'"anthropic_version"' in body

    def inspect(self, request: Document, path: str) -> Facts:
        return msgspec.structs.replace(super().inspect(request, path), streaming=path.endswith("-stream"))


class Opaque(msgspec.Struct, gc=False):
    metrics: Json | None = msgspec.field(default=None, name="amazon-bedrock-invocationMetrics")


class OpaqueReader(JsonReader[Opaque]):
    """Whatever the model's events look like, Bedrock adds its metrics to the last."""

    decoder = msgspec.json.Decoder(Opaque)

    def label(self, body: Opaque) -> int:
        self.complete |= body.metrics is not None
        return TEXT | TERMINAL if self.complete else TEXT


class Invoke(_Bedrock):
    name = "bedrock-invoke"
    wire = InvokeWire()
    paths = _INVOKE_PATHS

    def inspect(self, request: Document, path: str) -> Facts:
        return Facts(streaming=path.endswith("-stream"))

    def reader(self, facts: Facts, prefix: str = "") -> Reader:
        return OpaqueReader(self.wire, "")

    def envelope(self, facts: Facts) -> Envelope:
        return BedrockEnvelope(self.wire)

    def scrub(self, request: Document, prefix: str) -> None:
        """We never seal these streams."""
