"""What a dialect provides, and the part of reading and writing that all of them share."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar, Generic, TypeVar

import msgspec

from unbroken.dialects import unknown
from unbroken.dialects.asking import ends_in_question
from unbroken.dialects.jsontext import REJECTED, Document, Json, dumps, loads, mentions
from unbroken.dialects.markers import NEEDLE
from unbroken.dialects.shapes import Shape
from unbroken.dialects.wires.base import Wire
from unbroken.dialects.wires.pictures import LARGE, around_pictures, without_pictures
from unbroken.dialects.wires.sse import SseFramer
from unbroken.recovery.ending import Ending, loggable
from unbroken.recovery.events import (
    CLOSING,
    DELTA,
    ERROR,
    KEEPALIVE,
    METADATA,
    TERMINAL,
    THINKING,
    TOOL,
    UNKNOWN,
    Event,
)
from unbroken.recovery.failures import Cause, Problem
from unbroken.recovery.policy import Seal
from unbroken.recovery.roles import BrokenStreamError, Envelope, PieceIn, Place, Prefill, Reader
from unbroken.recovery.verdicts import judge_event

Body = TypeVar("Body")
AZURE = "(?:/deployments/{model}(?:/[^/]+)?)?"
VERTEX = "/models/{model}:(?:streamR|r)awPredict"
_CONTINUES = re.compile(rb'"(?:continuationToken|continuation_token|resumption)"')
_PING = re.compile(rb"(?m)^ *event: ?ping\r?$")
_STATISTICS = ("usage", "usageMetadata", "prompt_eval_count", "eval_count")


class Facts(msgspec.Struct, frozen=True, omit_defaults=True):
    """What recovery needs to know about a request."""

    streaming: bool = False
    model: str = ""
    side_effects: bool = False
    choices: int = 1
    stored: bool = False
    """The provider keeps the response, and the client may refer to it by id."""
    reference: str | None = None
    """An id of something that one provider stores, which pins the request to that provider."""
    continuable: bool = False
    offers_tools: bool = False
    background: bool = False
    """The provider goes on without the connection, and a client may resume by its events' numbers."""
    vertex: bool = False
    """It goes to Vertex AI, which numbers some enums unlike the Gemini API."""
    simply_ends: bool = False
    """Its server gives no sign of a whole answer, so a clean end counts as `[DONE]`."""
    answer_due: bool = False
    """It ends in a user's message, so an ending with no answer is a failure. Only captures note it."""
    answer_likely: bool = False
    """The same, but it may also end in a tool's result."""

    def is_answer_due(self, or_result: bool) -> bool:
        return self.answer_due or (or_result and self.answer_likely)


class Dialect(ABC):
    """All that is particular to one API."""

    name: str
    wire: Wire
    reader_class: "type[JsonReader[Any]]"
    envelope_class: "type[JsonEnvelope]"
    key_header = "Authorization"
    paths: tuple[str, ...]
    """Patterns for the endings of its paths, with `{model}` where one names the model."""
    creating_paths: tuple[str, ...] = ()
    """Paths that create something lasting: never re-issued, but fragments are still removed there."""
    takes_prefill = False
    takes_note = True
    """Whether it has a user's turn, in which a rewrite can be asked for."""
    may_hide_calls = False
    """Whether its servers can stay silent until a call is whole."""

    def claims(self, path: str, query: str, body: bytes) -> bool:
        """Whether a request to one of `paths` is in this dialect, and not in another that shares them."""
        return True

    def may_hold_markers(self, path: str, body: bytes) -> bool:
        return mentions(body, NEEDLE)

    @abstractmethod
    def inspect(self, request: Document, path: str) -> Facts: ...

    def is_answer_due(self, request: Document, or_result: bool = False) -> bool:
        return ends_in_question(request, or_result)

    def reader(self, facts: Facts, prefix: str = "") -> "JsonReader[Any]":
        return self.reader_class(self, facts, prefix if self.reader_class.has_signatures else "")

    @abstractmethod
    def error_body(self, problem: Problem) -> Json: ...

    def error_response(self, problem: Problem) -> tuple[dict[str, str], bytes]:
        return {"Content-Type": "application/json"}, dumps(self.error_body(problem))

    def scrub(self, request: Document, prefix: str) -> None:  # noqa: B027
        """Remove sealed fragments, and signed thinking that the upstream with `prefix` did not make."""

    def bound_to(self, request: Document) -> str:
        """The prefix of a fallback that made history which no other can read, nor do without."""
        return ""

    def prefix_whole_answer(self, answer: Json, prefix: str) -> list[str]:
        """Put `prefix` on the signatures in an answer that is not streamed. Returns the ids in it."""
        return []

    def can_continue(self, request: Document) -> bool:
        """Whether the rest of a cut text, asked for separately, would make a valid answer to `request`."""
        return False

    def add_note(self, request: Document, note: str) -> None:
        """Make `note` the last thing that the user says. All else stays, so the prompt's cache is hit."""
        raise NotImplementedError

    def add_prefill(self, request: Document, prefill: Prefill, host: str, path: str) -> str:
        """Turn `request` into one for the rest of `prefill`. Returns the path to send it to."""
        raise NotImplementedError

    def reattaching(self, request: Document, place: Place) -> list[tuple[str, str]]:
        """The query of a GET of the job, which streams its events after `place`."""
        raise NotImplementedError

    def named_items(self, request: Document) -> list[str]:
        """The ids in the conversation that the provider may look for among the items that it has stored."""
        return []

    def replace_items(self, request: Document, aliases: Mapping[str, str]) -> None:  # noqa: B027
        """Name the items that the provider really stored in their place."""


class JsonEnvelope(Envelope):
    """Passes events on as they are, which is all that a stream with no thinking of its own needs."""

    def __init__(self, dialect: Dialect, facts: Facts) -> None:
        self._wire = dialect.wire
        self._decode = dialect.reader_class.decode
        self._error_body = dialect.error_body
        self._facts = facts
        self._filler = dialect.wire.keepalive
        self.nameless_events = True
        """Whether a keep-alive may be an event whose id is empty, for want of the answer's."""

    def avoid_empty_events(self) -> None:
        if self._filler.startswith(b":"):
            self._filler = self._filler[:-1]  # the comment joins the next event

    def meet(self, opening: Sequence[Event]) -> None:
        for event in opening:
            self._filler = self._wire.keepalive_after(event.raw) or self._filler

    def send(self, event: Event) -> bytes:
        return event.raw

    def decoded(self, deltas: Event) -> Iterable[Event]:
        frames = self._wire.new_framer().feed(deltas.raw)
        return [Event(raw, deltas.labels, data and self._decode(data)) for raw, data, _ in frames]

    def seal(self, mode: Seal) -> bytes:
        return b""

    def keepalive(self, held: Event | None) -> bytes:
        return self._filler

    def error(self, problem: Problem) -> bytes:
        return self._wire.encode_error(self._error_body(problem), problem.status)


class JsonReader(Reader, Generic[Body]):
    """Decodes each frame once, into only the fields that `label` needs."""

    decoder: "msgspec.json.Decoder[Body]"
    has_terminal_event: ClassVar[bool] = True
    has_signatures: ClassVar[bool] = True

    def __init__(self, dialect: Dialect, facts: Facts, prefix: str) -> None:
        self._wire = dialect.wire
        self._framer = dialect.wire.new_framer(without_pictures)
        self._expected = facts.choices
        self._done = False  # whether `[DONE]` has come
        self._all_finished = False  # whether every choice has a finish reason, with no output after it
        self._finishes_early = False  # whether output has followed one
        self.pending = self._framer.buffer
        self.ending = Ending()
        self._open: dict[object, int] = {}  # the labels of the open blocks, or of a choice that is in a call
        self.prefix = prefix  # for a fallback's signatures, so that later turns can tell who made them

    @abstractmethod
    def label(self, body: Body) -> int: ...

    def prefix_signatures(self, payload: Json) -> list[Json]:
        """Put `prefix` on the signatures in an event, and return the events to send for it."""
        return [payload]

    def label_done(self) -> int:
        """Label `[DONE]`, which gateways append to any dialect."""
        self._done = True
        self.note_clean_end()
        if not self.complete:
            raise BrokenStreamError(Cause.EARLY_END)
        return CLOSING

    def note_clean_end(self) -> None:
        self.complete |= self._all_finished

    def tool_unfinished(self) -> bool:
        return TOOL in self._open.values()

    def name_of(self, event: Event) -> str:
        return loggable(unknown.name_of(self._wire.payload(event.raw))) or "unnamed"

    def read(self, data: bytes, takes: Callable[[bytes], bool] | None = None) -> Iterator[Event]:
        try:
            for frame in self._framer.feed(data):
                if not (takes and takes(frame[0])):
                    yield self._event(*frame)
        except BrokenStreamError:
            self._note_torn()
            raise

    def more_like(self, event: Event) -> PieceIn | None:
        plain = type(self._framer) is SseFramer and not (self.prefix or self._finishes_early)
        return self._more_like(event) if plain else None

    def _note_finished(self, all_finished: bool) -> None:
        """Some gateways put a finish reason on every chunk. Theirs proves nothing until a clean end."""
        self._all_finished = all_finished
        self.complete = all_finished and not self._finishes_early

    def _label_finish(self, said: int) -> int:
        """Such a gateway's finish does not close the text beside it, which would then wait for the end."""
        return 0 if self._finishes_early and said & DELTA and not self.ending.failure else CLOSING

    def _note_torn(self) -> None:
        self._all_finished = False
        self.complete &= self.has_terminal_event

    def _open_block(self, key: object, label: int) -> int:
        self._open[key], self.thinking_open = label, label == THINKING
        return label

    def _close_block(self, key: object, otherwise: int = UNKNOWN) -> int:
        """Returns its label, except that the end of thinking is METADATA."""
        label = self._open.pop(key, otherwise)
        self.thinking_open &= label != THINKING
        return METADATA if label == THINKING else label

    def _more_like(self, event: Event) -> PieceIn | None:
        return None

    def _more_arguments(self, shape: Shape, call: object) -> PieceIn:
        def piece_in(data: bytes) -> str | None:
            if piece := shape.piece_in(data):
                self.ending.add_arguments(call, piece)
            return piece

        return piece_in

    def last_event(self, terminate: bool) -> Event | None:
        frame = self._framer.tail(terminate or not self.has_terminal_event)
        try:
            return frame and self._event(*frame)
        except BrokenStreamError:
            self._note_torn()
            return None

    def _event(self, raw: bytes, data: bytes | None, error: str | None) -> Event:
        if data is None:
            return Event(raw, KEEPALIVE)
        body: Body | None
        try:
            body = self.decoder.decode(data)
        except REJECTED:
            if data.strip() == b"[DONE]":
                return Event(raw, self.label_done())
            if data.lstrip().startswith(b":") or _PING.search(raw):
                return Event(raw, KEEPALIVE)  # a comment wrapped as data, or a ping that is no JSON
            body = self.decode(data)

        labels = UNKNOWN if body is None else self.label(body)
        if error is not None and not labels & ERROR:
            labels = ERROR | TERMINAL
        if labels & ERROR:
            self.failure = self.failure or judge_event(data, error or "")
        elif data is raw:
            raise BrokenStreamError  # JSON with no framing, which a client would not see
        elif labels == UNKNOWN and unknown.is_bookkeeping(loads(data)):
            labels = KEEPALIVE
        elif self.prefix and (labels & (METADATA | TOOL | TERMINAL) or _CONTINUES.search(data)):
            raw = self._prefixed(raw, data)
        return Event(raw, labels, body)

    @classmethod
    def decode(cls, data: bytes) -> Body | None:
        """Leniently, if it must. None for valid JSON of a shape that we do not know."""
        try:
            return cls.decoder.decode(data)
        except REJECTED:
            pass
        for ignored in ((), _STATISTICS):  # an odd token count must not hide the end of a stream
            with suppress(*REJECTED):
                body: Body = msgspec.json.decode(_tidied(data, ignored), type=cls.decoder.type, strict=False)
                return body
        return None

    def _prefixed(self, raw: bytes, data: bytes) -> bytes:
        if len(raw) - len(data) < LARGE // 2:  # otherwise `data` lacks its pictures
            return self._with_prefix(raw, data)
        return around_pictures(raw, lambda short: self._with_prefix(short, self._wire.json_of(short)[-1]))

    def _with_prefix(self, raw: bytes, data: bytes) -> bytes:
        *extra, payload = self.prefix_signatures(loads(data))
        if payload != loads(data):
            raw = self._wire.replace(raw, payload)
        return b"".join(map(self._wire.encode, extra)) + raw


def _tidied(data: bytes, ignored: tuple[str, ...]) -> bytes:
    """The same JSON with no null, NaN, half surrogate pair or `ignored` field."""

    def keep(fields: Json) -> Json:
        return {key: value for key, value in fields.items() if value is not None and key not in ignored}

    try:
        value = json.loads(data.decode(errors="replace"), object_hook=keep, parse_constant=lambda _: None)
        return json.dumps(value, ensure_ascii=False).encode(errors="replace")
    except (ValueError, RecursionError):
        raise BrokenStreamError from None


def text_of(value: Any) -> str:
    return value if isinstance(value, str) else ""


def count_of(value: Any) -> int:
    """Protobuf's JSON may have a number as a string."""
    value = int(value) if isinstance(value, str) and value.isdecimal() and len(value) < 10 else value
    return value if isinstance(value, int) and value > 1 else 1
