"""One reply, as each API would send it. Nothing here uses the dialects, so tests can hold them to it."""

import base64
import json
from collections.abc import Callable

import msgspec

from unbroken.dialects.wires.eventstream import pack
from unbroken.faults.scripts import (
    anthropic,
    chat,
    code_assist,
    completions,
    converse,
    gemini,
    interactions,
    ollama,
    responses,
)
from unbroken.faults.scripts.reply import Events, Json, Piece, Reply, ToolCall

__all__ = ["APIS", "EVERY_API", "Api", "Piece", "Reply", "ToolCall"]


def _json(payload: Json) -> bytes:
    return json.dumps(payload, separators=(",", ":"), ensure_ascii=False).encode()


def _sse(payload: Json) -> bytes:
    return b"data: %b\n\n" % _json(payload)


def _named_sse(payload: Json, name_key: str = "type") -> bytes:
    return b"event: %b\n%b" % (payload[name_key].encode(), _sse(payload))


def _converse_frame(payload: Json) -> bytes:
    [(name, body)] = payload.items()
    return pack(_json(body), name)


def _invoke_frame(payload: Json) -> bytes:
    return pack(_json({"bytes": base64.b64encode(_json(payload)).decode()}), "chunk")


class Api(msgspec.Struct, frozen=True):
    path: str
    """Where a streaming request goes."""
    request: Json
    """The smallest such request."""
    streamed: Callable[[Reply], Events]
    unstreamed: Callable[[Reply], Json]
    frame: Callable[[Json], bytes]
    ping: bytes
    overload: bytes
    content_type: str = "text/event-stream"
    last: bytes = b""

    def pieces(self, reply: Reply) -> list[Piece]:
        pieces = [Piece(part, self.frame(payload)) for part, payload in self.streamed(reply)]
        if self.last == b"]":
            pieces[0] = Piece(pieces[0].part, b"[" + pieces[0].data.lstrip(b",\r\n"))
        return [*pieces, Piece("trailer", self.last)] if self.last else pieces


_MESSAGES = [{"role": "user", "content": "Hello"}]
_ASK = {"model": "scripted", "stream": True, "messages": _MESSAGES}
_OPENAI_OVERLOAD = {"message": "Overloaded", "type": "server_error", "param": None, "code": "server_error"}
_GEMINI_OVERLOAD = {"error": {"code": 503, "message": "Overloaded", "status": "UNAVAILABLE"}}
_INTERACTIONS_OVERLOAD = {"code": "service_unavailable", "message": "Overloaded"}
_BEDROCK = {
    "ping": pack(b"{}", "unbrokenKeepAlive"),
    "overload": pack(b'{"message":"Overloaded"}', "serviceUnavailableException", "exception"),
    "content_type": "application/vnd.amazon.eventstream",
}
_ANTHROPIC = Api(
    "/v1/messages",
    _ASK | {"max_tokens": 1000},
    anthropic.streamed,
    anthropic.unstreamed,
    _named_sse,
    ping=_named_sse({"type": "ping"}),
    overload=_named_sse({"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}),
)
_GEMINI = Api(
    "/v1beta/models/scripted:streamGenerateContent?alt=sse",
    {"contents": [{"role": "user", "parts": [{"text": "Hello"}]}]},
    gemini.streamed,
    gemini.unstreamed,
    lambda payload: b"data: %b\r\n\r\n" % _json(payload),
    ping=b"\r\n\r\n",
    overload=_sse(_GEMINI_OVERLOAD),
)
_INVOKE = msgspec.structs.replace(
    _ANTHROPIC,
    path="/model/scripted/invoke-with-response-stream",
    request={"anthropic_version": "bedrock-2023-05-31", "max_tokens": 1000, "messages": _MESSAGES},
    frame=_invoke_frame,
    **_BEDROCK,
)

APIS = {
    "anthropic": _ANTHROPIC,
    "chat": Api(
        "/v1/chat/completions",
        _ASK,
        chat.streamed,
        chat.unstreamed,
        _sse,
        ping=b": processing\n\n",
        overload=_sse({"error": _OPENAI_OVERLOAD}),
        last=b"data: [DONE]\n\n",
    ),
    "responses": Api(
        "/v1/responses",
        {"model": "scripted", "stream": True, "input": _MESSAGES},
        responses.streamed,
        responses.unstreamed,
        _named_sse,
        ping=b": processing\n\n",
        overload=_named_sse({"type": "error", "error": _OPENAI_OVERLOAD}),
    ),
    "gemini": _GEMINI,
    "gemini-array": msgspec.structs.replace(
        _GEMINI,
        path=_GEMINI.path.partition("?")[0],
        frame=lambda payload: b",\r\n" + _json(payload),
        overload=b",\r\n" + _json(_GEMINI_OVERLOAD),
        content_type="application/json",
        last=b"]",
    ),
    "gemini-code-assist": msgspec.structs.replace(
        _GEMINI,
        path="/v1internal:streamGenerateContent?alt=sse",
        request={"model": "scripted", "project": "scripted", "request": _GEMINI.request},
        streamed=code_assist.streamed,
        unstreamed=code_assist.unstreamed,
    ),
    "interactions": Api(
        "/v1beta/interactions",
        {
            "model": "scripted",
            "stream": True,
            "input": [{"type": "user_input", "content": [{"type": "text", "text": "Hello"}]}],
        },
        interactions.streamed,
        interactions.unstreamed,
        lambda payload: _named_sse(payload, "event_type"),
        ping=b": processing\n\n",
        overload=_named_sse({"event_type": "error", "error": _INTERACTIONS_OVERLOAD}, "event_type"),
        last=b"event: done\ndata: [DONE]\n\n",
    ),
    "ollama": Api(
        "/api/chat",
        _ASK,
        ollama.streamed,
        ollama.unstreamed,
        lambda payload: _json(payload) + b"\n",
        ping=b'{"model":"scripted","message":{"role":"assistant","content":""},"done":false}\n',
        overload=b'{"error":"model runner has unexpectedly stopped"}\n',
        content_type="application/x-ndjson",
    ),
    "bedrock-converse": msgspec.structs.replace(
        _INVOKE,
        path="/model/scripted/converse-stream",
        request={"messages": [{"role": "user", "content": [{"text": "Hello"}]}]},
        streamed=converse.streamed,
        unstreamed=converse.unstreamed,
        frame=_converse_frame,
    ),
    "bedrock-anthropic": _INVOKE,
}
"""Those that have thinking and calls, by the name of the dialect that reads each."""

EVERY_API = APIS | {
    "completions": msgspec.structs.replace(
        APIS["chat"],
        path="/v1/completions",
        request={"model": "scripted", "stream": True, "prompt": "Hello"},
        streamed=completions.streamed,
        unstreamed=completions.unstreamed,
    )
}
