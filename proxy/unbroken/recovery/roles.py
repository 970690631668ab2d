"""The two roles that a dialect plays for the core: reading a provider, and writing to a client."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from io import StringIO
from typing import Any, ClassVar

import msgspec

from unbroken.recovery.ending import Ending
from unbroken.recovery.events import TEXT, THINKING, Event, Usage
from unbroken.recovery.failures import Cause, Failure, Problem
from unbroken.recovery.policy import Continue, Seal
from unbroken.recovery.thought import Thought

_MOST_KEPT = 1 << 21  # characters of a text, which is more than any model writes
_LONGEST_THOUGHT = 1 << 14  # beyond that, only its digest is kept
PieceIn = Callable[[bytes], str | None]
"""Gives what a read adds to a run of deltas, if it is one more of them and nothing else."""


class BrokenStreamError(Exception):
    """The bytes themselves show that the stream cannot become a whole answer."""

    def __init__(self, cause: Cause = Cause.MALFORMED) -> None:
        self.cause = cause


class Place(msgspec.Struct, frozen=True):
    """How far the stream of a job has been read."""

    job: str
    after: str
    """The number or id of the last event."""


class Reader(ABC):
    """Frames and labels one attempt's bytes."""

    complete = False
    """Whether the answer would be whole if the stream ended now."""
    thinking_open = False
    """Whether a thinking block is open, in which a model can be silent for long."""
    failure: Failure | None = None
    """What the first event labelled ERROR said."""
    usage: Usage | None = None
    usage_follows = False
    """Whether the API sends it after the terminal event, and it has yet to come."""
    pending: bytearray
    """The start of the event that is still arriving."""
    ending: Ending
    """Takes every finish reason and call."""
    place: Place | None = None
    """Set while the provider goes on without the connection, and can send the rest on another."""

    @abstractmethod
    def read(self, data: bytes, takes: Callable[[bytes], bool] | None = None) -> Iterator[Event]:
        """Yield the events that `data` completes, except those whose bytes the caller `takes` undecoded.

        Raises `BrokenStreamError`.
        """

    def reattach(self) -> None:
        """Read on from `place`, in the bytes of another connection."""
        raise NotImplementedError

    def more_like(self, event: Event) -> PieceIn | None:
        """A short cut past `read`, for deltas that add only their piece to what `event` said."""
        return None

    def words(self, event: Event) -> str | None:
        """What an event labelled TEXT adds to the text, or None if that is no plain text."""
        return None

    def lead_in(self, event: Event) -> str | None:
        """Its `words`, if they can be part of a sentence before a call."""
        return self.words(event)

    def piece(self, event: Event) -> str | None:
        """What a delta adds to a text, to thinking or to a call's arguments, if it adds nothing else."""
        return self.words(event)

    @abstractmethod
    def name_of(self, event: Event) -> str:
        """The type of an unknown event, safe to log."""

    def note_clean_end(self) -> None:  # noqa: B027
        """The stream has ended with no cut, which can make it `complete`."""

    def read_message(self, message: dict[str, Any]) -> bool:
        """Tell `ending` of an answer that is not streamed. False for another body, such as a token count."""
        return False

    @abstractmethod
    def last_event(self, terminate: bool) -> Event | None:
        """The final event, if only its terminator is missing; `terminate` adds that."""

    @abstractmethod
    def tool_unfinished(self) -> bool: ...


class Prefill(msgspec.Struct, frozen=True):
    """The delivered text that an upstream is asked to continue. Captures store it."""

    text: str
    how: Continue
    tokens: int = 0
    """A lower bound on the tokens spent so far."""
    text_ended: bool = False
    """Whether the attempts that wrote the text came to its end."""
    call_begun: bool = False
    """Whether they had begun a call after it, so that a continuation must have one."""


class Envelope(ABC):
    """The one message that the client sees, however many attempts fill it."""

    opens_with_event: ClassVar[bool] = False
    """Whether clients take no keep-alive event before the message's first event."""
    alias: tuple[str, str] | None = None
    """The id that the client knows the response by, and the id that the provider stored it under."""
    stored_ids: tuple[str, ...] = ()
    """What the provider stored and the client can refer to later."""
    item_aliases: Mapping[str, str] = {}
    """After a rewrite: for the id of each of the client's items, the stored items' that stand for it."""
    text: StringIO | None = None
    """The text that the client has, for as long as a continuation would make a valid message."""
    thought: Thought | None = None
    """What the client has of its latest block of thinking, in the APIs whose seal names a digest of that."""
    unread = b""
    """The latest delta that left without `send`."""
    _trim: Callable[[str], str] | None = None

    @abstractmethod
    def send(self, event: Event) -> bytes:
        """Note that `event` leaves, and return its bytes: the provider's own, unless it is spliced."""

    @abstractmethod
    def meet(self, opening: Sequence[Event]) -> None:
        """Takes the first events that leave of each attempt, ahead of `send`."""

    def ignores_run(self, labels: int) -> bool:
        """Whether the deltas that `more_like` finds in such a run may leave without `send`."""
        return False

    @abstractmethod
    def decoded(self, deltas: Event) -> Iterable[Event]:
        """Each of the deltas that were joined while they were held, for a run that it does not ignore."""

    def keeper(self, labels: int) -> Callable[[str], object]:
        """What to call with the piece of each such delta."""
        kept = self.text if labels & TEXT else self.thought if labels & THINKING else None
        return kept.write if kept else len

    def limit_memory(self) -> None:
        if self.text and self.text.tell() > _MOST_KEPT:
            self.text = None
        if self.thought and self.thought.tell() > _LONGEST_THOUGHT:
            self.thought.condense()

    @property
    def kept(self) -> int:
        """How many delivered characters it keeps."""
        return sum(kept.tell() for kept in (self.text, self.thought) if kept)

    @property
    def thinks_in_text(self) -> bool:
        """Whether a fragment would stay in the answer's text, inside `<think>`."""
        return False

    @abstractmethod
    def seal(self, mode: Seal) -> bytes:
        """Close what a cut attempt left open, and splice the events that follow."""

    def retract(self) -> bytes:
        """Leave a cut text unclosed, so that a client which takes that back does so, and go on after it."""
        return self.seal(Seal.OPEN)

    @abstractmethod
    def keepalive(self, held: Event | None) -> bytes:
        """Bytes that change nothing but the client's timers. `held` is the next event in line."""

    def bare_keepalive(self, held: Event | None) -> bytes:
        """One that only has to be bytes. Healthy streams get it, so it must leave no trace in the answer."""
        return self.keepalive(held)

    @abstractmethod
    def error(self, problem: Problem) -> bytes: ...

    def delivered_text(self) -> str | None:
        text = self.text.getvalue() if self.text else ""
        return text if text.strip() else None

    def join(self, trim: Callable[[str], str]) -> bytes:
        """Make the events that follow go on with `text`, and drop their thinking."""
        self._trim = trim
        return b""

    def _think(self, piece: str) -> None:
        if self.thought:
            self.thought.write(piece)

    def _fresh(self, words: str) -> str:
        """Note a piece of text that is about to leave, and return it without what the client has."""
        words = self._trim(words) if self._trim else words
        if self.text is not None:
            self.text.write(words)
        return words
