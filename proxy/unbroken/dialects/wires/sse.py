"""Server-sent events."""

import re
from collections.abc import Iterable

from unbroken.dialects.jsontext import Json, dumps
from unbroken.dialects.wires.base import Frame, Framer, Wire

_BLANK_LINE = re.compile(rb"\n\r?\n")
one_event = re.compile(rb"(?:event: (?!error)[\w.]+\r?\n)?data: (\S[^\n]*+)\n\r?\n").fullmatch
"""Matches what most reads are: one whole event. Group 1 is its data."""
_BOM = b"\xef\xbb\xbf"


class SseFramer(Framer):
    def feed(self, data: bytes) -> Iterable[Frame]:
        buffer = self.buffer
        if buffer:
            searched = max(len(buffer) - 2, 0)
            buffer += data
            if not _BLANK_LINE.search(buffer, searched):
                return ()
            data = bytes(buffer)
            buffer.clear()
        elif event := one_event(data):
            return ((data, event[1], None),)

        frames = []
        start = 0
        for match in _BLANK_LINE.finditer(data):
            end = match.end()
            frames.append(_parse(data[start:end]))
            start = end
        buffer += data[start:]
        return frames

    def tail(self, terminate: bool) -> Frame | None:
        raw = bytes(self.buffer)
        self.buffer.clear()
        if terminate and raw.strip():
            raw += b"\n" if raw.endswith(b"\n") else b"\n\n"
        frame = _parse(raw)
        # An event that was cut before its data is not a keep-alive: clients fail on it.
        return frame if frame[1] or raw.isspace() else None


def _parse(raw: bytes) -> Frame:
    data = []
    error = None
    foreign = False
    for line in raw.removeprefix(_BOM).splitlines():
        field, colon, value = line.partition(b":")
        if field == b"data":
            data.append(value)
        elif field == b"event":
            error = "" if value.strip() == b"error" else None
        elif field == b"error":  # GPUStack and llama.cpp
            data.append(value)
            error = ""
        elif line.strip() and not (colon and (not field or field.isalpha())):
            foreign = True
    if data:
        joined = b"\n".join(data)
        return raw, joined if joined.strip() else None, error
    # Gemini sends some errors as bare JSON, and a failing hop can send anything.
    return raw, raw if foreign else None, error


class Sse(Wire):
    content_type = "text/event-stream"
    openings = (b"data:", b"event:", b"id:", b"retry:", b":")
    new_framer = SseFramer

    def encode(self, payload: Json) -> bytes:
        return b"data: %b\n\n" % dumps(payload)


class NamedSse(Sse):
    """Repeats each payload's type in an `event:` line, without which some SDKs skip it."""

    def encode(self, payload: Json) -> bytes:
        return b"event: %b\ndata: %b\n\n" % (dumps(payload.get("type", ""))[1:-1], dumps(payload))
