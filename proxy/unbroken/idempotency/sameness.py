"""What SDKs do under one key by themselves: they encode a request anew, and they send follow-ups."""

import re
from email.message import Message
from hashlib import sha256

from unbroken.dialects.asking import HISTORIES, RESULT_FIELDS
from unbroken.dialects.jsontext import Document, Json, objects
from unbroken.recovery import codings
from unbroken.upstreams.headers import Headers

_CONTINUATION_TOKENS = ("continuationToken", "continuation_token")


def is_encoded(headers: Headers) -> bool:
    return "Content-Encoding" in headers or bool(_boundary(headers))


def content_digest(body: bytes, headers: Headers, limit: int) -> str:
    """A digest that leaves out compression and a multipart boundary. Empty if the body cannot be read."""
    coding, boundary = codings.coding_of(headers.get("Content-Encoding")), _boundary(headers)
    try:
        plain = memoryview(codings.decode(coding, body, limit))
    except codings.CodingError:
        return ""
    digest, start = sha256(), 0
    for delimiter in re.finditer(re.escape(b"--" + boundary), plain) if boundary else ():
        digest.update(sha256(plain[start : delimiter.start()]).digest())
        start = delimiter.end()
    digest.update(sha256(plain[start:]).digest())
    return digest.hexdigest()


def is_follow_up(request: Document) -> bool:
    """Whether it asks for the rest of an answer, or hands in the results of an answer's tool calls."""
    endings = [last for field in HISTORIES for last in request.last(field, 1)]
    return any(map(request.has, _CONTINUATION_TOKENS)) or any(map(_holds_a_result, endings))


def _holds_a_result(message: Json) -> bool:
    parts = [message, *objects(message.get("content")), *objects(message.get("parts"))]
    return message.get("role") == "tool" or any(
        str(part.get("type")).endswith(("_result", "_call_output")) or RESULT_FIELDS & part.keys()
        for part in parts
    )


def _boundary(headers: Headers) -> bytes:
    content_type = headers.get("Content-Type", "")
    if not content_type.lower().startswith("multipart/"):
        return b""
    header = Message()
    header["Content-Type"] = content_type
    return header.get_boundary("").encode(errors="surrogateescape")
