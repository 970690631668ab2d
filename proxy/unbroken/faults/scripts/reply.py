"""What a model says, whatever the API."""

import base64
import json
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import msgspec

Json = dict[str, Any]
Part = Literal["opening", "thinking", "signature", "text", "tool", "closing", "terminal", "trailer"]
Ending = Literal["provider_failure", "model_failure", "missing_call", "half_call", "token_limit", "refusal"]
Events = Iterator[tuple[Part, Json]]


class ToolCall(msgspec.Struct, frozen=True):
    name: str
    arguments: Json
    pieces: int = 4
    """At most this many events carry the arguments, in the APIs that split them."""


class Reply(msgspec.Struct, frozen=True):
    thinking: str = ""
    text: str = ""
    tool: ToolCall | None = None
    id: str = "1"
    """Part of every id and signature in it."""
    model: str = "scripted"
    parallel: tuple[ToolCall, ...] = ()
    """Further calls, after `tool`."""
    phase: Literal["commentary", "final_answer"] | None = None
    """What Responses announces its text as."""
    ending: Ending | None = None
    """In place of the usual one, where the API has a way to say it."""

    def arguments(self, tool: ToolCall) -> str:
        """As JSON text. A flawed call has only half of it, and so has one that meets the token limit."""
        text = json.dumps(tool.arguments)
        return text[: len(text) // 2] if self.ending in ("half_call", "token_limit") else text

    @property
    def calls(self) -> dict[str, ToolCall]:
        """By what their ids end in."""
        calls = (self.tool, *self.parallel) if self.tool else ()
        return {f"{self.id}_{number}" if number else self.id: call for number, call in enumerate(calls)}

    @property
    def signature(self) -> str:
        return base64.b64encode(f"signature of {self.id}".encode()).decode()

    @property
    def tokens(self) -> int:
        return len(words(self.thinking) + words(self.text)) + len(self.calls)


class Piece(NamedTuple):
    part: Part
    data: bytes


def words(text: str) -> list[str]:
    return re.findall(r"\s*\S+|\s+", text)


def argument_pieces(tool: ToolCall, reply: Reply) -> list[str]:
    text = reply.arguments(tool)
    step = len(text) // tool.pieces + 1
    return [text[start : start + step] for start in range(0, len(text), step)]
