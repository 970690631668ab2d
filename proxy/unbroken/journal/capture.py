"""The evidence of one turn: all that went into the core, in order, and all that came out to the client.

This is a stored format. Fields may be added with defaults; none may change its meaning.
"""

from collections.abc import Callable
from hashlib import sha256
from typing import Any

import msgspec

from unbroken.dialects import StreamSpec
from unbroken.recovery.failures import Failure, Problem
from unbroken.recovery.roles import Prefill
from unbroken.recovery.stream import Stream


class _Step(msgspec.Struct, tag=str.lower, tag_field="step", omit_defaults=True):
    """A call on `Stream`, by the same name."""


class Begin(_Step):
    mark: str = ""
    prefill: Prefill | None = None


class Feed(_Step):
    data: bytes
    now: float = 0.0


class End(_Step):
    cut: Failure


class Lift(_Step):
    pass


class OpenEnvelope(_Step):
    pass


class Keepalive(_Step):
    pass


class Refuse(_Step):
    pass


class Fail(_Step):
    problem: Problem


Step = Begin | Feed | End | Lift | OpenEnvelope | Keepalive | Refuse | Fail


class Capture(msgspec.Struct, omit_defaults=True):
    id: str
    spec: StreamSpec | None = None
    steps: list[Step] = []
    bodies: dict[int, bytearray] = {}
    """Answers that were no stream of events and so bypassed the core, by the index of their attempt."""
    delivered: bytearray = bytearray()
    truncated: bool = False

    def attempt(self, index: int) -> bytes:
        """What the upstream sent in one attempt."""
        if index in self.bodies:
            return bytes(self.bodies[index])
        current, pieces = -1, []
        for step in self.steps:
            current += isinstance(step, Begin)
            if current == index and isinstance(step, Feed):
                pieces.append(step.data)
        return b"".join(pieces)

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, data: bytes) -> "Capture":
        """Raises `msgspec.DecodeError`."""
        return msgspec.msgpack.decode(data, type=cls)


def digest(data: bytes) -> str:
    return sha256(data).hexdigest()


def perform(step: Step, stream: Stream) -> bytes:
    """Returns what the client must be sent next."""
    match step:
        case Begin(mark, prefill):
            stream.begin(mark, prefill)
            return b""
        case Feed(data, now):
            return stream.feed(data, now)
        case End(cut):
            return stream.end(cut)
        case Lift():
            return stream.lift()
        case OpenEnvelope():
            return stream.open_envelope()
        case Keepalive():
            return stream.keepalive()
        case Refuse():
            return stream.refuse()
        case Fail(problem):
            return stream.fail(problem)


class TapedStream:
    """Stands in for a `Stream`, and notes every call that changes it."""

    def __init__(self, stream: Stream, note: Callable[[Step], None]) -> None:
        self._stream = stream
        self._note = note

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def begin(self, mark: str = "", prefill: Prefill | None = None) -> None:
        self._take(Begin(mark, prefill))

    def feed(self, data: bytes, now: float) -> bytes:
        return self._take(Feed(data, now))

    def end(self, cut: Failure) -> bytes:
        return self._take(End(cut))

    def lift(self) -> bytes:
        return self._take(Lift())

    def open_envelope(self) -> bytes:
        return self._take(OpenEnvelope())

    def keepalive(self) -> bytes:
        return self._take(Keepalive())

    def refuse(self) -> bytes:
        return self._take(Refuse())

    def fail(self, problem: Problem) -> bytes:
        # A provider's words can hold a lone surrogate, which MessagePack cannot.
        message = problem.message.encode(errors="replace").decode()
        return self._take(Fail(msgspec.structs.replace(problem, message=message)))

    def _take(self, step: Step) -> bytes:
        self._note(step)
        return perform(step, self._stream)
