"""Joins a continuation to the text that the client has, or refuses it.

Nothing of a continuation leaves until it has passed. A rewrite passes once every character of the client's
text has come back and a new word or a call has followed. So the client ends with a reply that the model wrote
in one piece, in any language. A refusal costs the client only the error that it would have had anyway, so
doubt ends in a refusal.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import StrEnum

from unbroken.recovery.events import (
    CLOSING,
    DELTA,
    KEEPALIVE,
    METADATA,
    PREAMBLE,
    PROVIDER_TOOL,
    TERMINAL,
    TEXT,
    THINKING,
    TOOL,
    UNKNOWN,
    Event,
)
from unbroken.recovery.policy import Continue
from unbroken.recovery.roles import Prefill

_MOST_HELD = 1 << 22
_OPENING = 24  # so many characters in common with the answer's start are no accident


class Refusal(StrEnum):
    """The `code` of a refused attempt."""

    DIFFERS = "ContinuationDiffers"
    EMPTY = "ContinuationEmpty"
    NO_CALL = "ContinuationWithoutCall"
    RESTART = "ContinuationRestarted"
    TOO_LONG = "ContinuationTooLong"


class RefusedError(Exception):
    def __init__(self, why: Refusal) -> None:
        self.why = why


def joiner_for(prefill: Prefill) -> "Joiner":
    return _AfterPrefill(prefill) if prefill.how is Continue.PREFILL else _Rewrite(prefill)


class Joiner(ABC):
    """One continuation: `admit` holds its events until it passes, and `trim` then cuts the overlap off."""

    def __init__(self, prefill: Prefill) -> None:
        self.prefill = prefill
        self.passed = False
        self.refusal: Refusal | None = None
        self._held: list[Event] = []
        self._held_bytes = 0
        self._fits = False
        self._overlap = 0  # the characters in the held events that the client has already

    def admit(self, event: Event, words: str | None) -> Sequence[Event]:
        """Take an event and its text, and return those that go on to the gate. Raises `RefusedError`."""
        if self.passed:
            return (event,)
        if event.labels in (KEEPALIVE, THINKING | DELTA):
            return ()  # new thinking is never delivered
        try:
            self._check(event, words or "")
        except RefusedError as refused:
            self.refusal = refused.why
            raise
        if not self.passed:
            return ()
        held, self._held = self._held, []
        return held

    def trim(self, text: str) -> str:
        """What is new in the continuation's next piece of text."""
        overlap, self._overlap = self._overlap, max(self._overlap - len(text), 0)
        return text[overlap:]

    @property
    def shortcoming(self) -> Refusal:
        """Why it has not passed, if it ends here."""
        return self.refusal or (Refusal.NO_CALL if self._fits else Refusal.EMPTY)

    def _check(self, event: Event, words: str) -> None:
        if self.refusal:
            raise RefusedError(self.refusal)
        self._held.append(event)
        self._held_bytes += len(event.raw)
        self._fits = self._fits or self._hear(event, words)
        self.passed = self._fits and bool(event.labels & TOOL or not self.prefill.call_begun)
        if self._held_bytes > _MOST_HELD and not self.passed:
            raise RefusedError(Refusal.TOO_LONG)
        if event.labels & TERMINAL and not self.passed:
            raise RefusedError(self.shortcoming)

    @abstractmethod
    def _hear(self, event: Event, words: str) -> bool:
        """Whether the text so far is known to fit. If so, `_overlap` is set. Raises `RefusedError`."""


class _Rewrite(Joiner):
    def __init__(self, prefill: Prefill) -> None:
        super().__init__(prefill)
        self._said = prefill.text.lstrip()
        self._repeated = 0
        self._new = ""
        self._before_text = (0, 0)  # the count and overlap of the events up to the opening, or to thinking

    @property
    def shortcoming(self) -> Refusal:
        return self.refusal or (Refusal.DIFFERS if self._repeated < len(self._said) else super().shortcoming)

    def _hear(self, event: Event, words: str) -> bool:
        if self._repeated < len(self._said):
            words = self._repeat(event, words)
            if self._repeated < len(self._said):
                return False
        new = self._new = (self._new + words).lstrip()
        if self._may_start_over(new) and not event.labels & (CLOSING | TERMINAL | TOOL):
            return False
        # A model that stops at the cut may round the text off, with a full stop, a bracket or a code fence.
        return any(map(str.isalnum, new)) or bool(event.labels & TOOL)

    def _may_start_over(self, new: str) -> bool:
        """A model may copy the text, and then answer from the start. Raises `RefusedError` once it has."""
        opening = self._said[:_OPENING]
        if len(opening) < _OPENING or self._said.find(opening, 1) > 0:  # such a text may well repeat itself
            return False
        if new.startswith(opening):
            raise RefusedError(Refusal.RESTART)
        return opening.startswith(new)

    def _repeat(self, event: Event, words: str) -> str:
        """Compare the next piece with the client's text, and return what goes beyond that."""
        heard = words if self._repeated else words.lstrip()
        due = self._said[self._repeated : self._repeated + len(heard)]
        if not heard.startswith(due):
            raise RefusedError(Refusal.DIFFERS)
        self._repeated += len(due)
        new, labels = heard[len(due) :], event.labels
        if labels == TEXT | DELTA and self._overlap > self._before_text[1] and not new:
            self._held_bytes -= len(self._held.pop().raw)  # one delta is enough to open the text
            return ""
        self._overlap += len(words) - len(new)
        if self._repeated < len(self._said):
            self._within_the_repeat(labels, words)
        return new

    def _within_the_repeat(self, labels: int, words: str) -> None:
        """Only thinking and the end of a block may interrupt it."""
        if labels & (TOOL | PROVIDER_TOOL | UNKNOWN) or (labels & (TEXT | CLOSING) == TEXT and not words):
            raise RefusedError(Refusal.DIFFERS)
        if labels & CLOSING:  # the client's text must stay open for the block that follows
            kept, self._overlap = self._before_text
            del self._held[kept:]
        elif labels & METADATA or (labels == PREAMBLE and len(self._held) == 1):
            self._before_text = len(self._held), self._overlap


class _AfterPrefill(Joiner):
    """The upstream is known to go on from a prefill, but some first repeat all of it."""

    def __init__(self, prefill: Prefill) -> None:
        super().__init__(prefill)
        said = self._said = prefill.text.strip()
        self._gap = prefill.text[len(prefill.text.rstrip()) :]  # white space that the upstream was not shown
        # "1" can go on with "1", and "ha ha" with more of it.
        self._repetitive = said.find(said[: len(said) // 2 + 1], 1) > 0 or sum(map(str.isalpha, said)) < 3
        self._may_be_whole = prefill.text_ended or said.endswith(tuple(".!?`。\uff01\uff1f"))
        self._heard = ""

    def _hear(self, event: Event, words: str) -> bool:
        self._heard += words
        ends = bool(event.labels & (CLOSING | TERMINAL | TOOL | PROVIDER_TOOL))
        echo = self._echo(ends)
        if echo is None:
            return False
        rest = self._heard[echo:]
        new = rest.lstrip()
        space = rest[: len(rest) - len(new)]
        if self._gap and new and not space:
            raise RefusedError(Refusal.DIFFERS)  # it goes on with a word that has ended
        self._overlap = echo + len(self._gap if space.startswith(self._gap) else space)
        return bool(new or event.labels & TOOL or (ends and self._may_be_whole))

    def _echo(self, ends: bool) -> int | None:
        """Where a repeat of the whole prefill ends; 0 if there is none, and None if it is too early."""
        said, heard = self._said, self._heard.lstrip()
        if self._repetitive and self._heard[:1].isspace():
            return 0
        if heard.startswith(said) and not self._repetitive:
            return len(self._heard) - len(heard) + len(said)
        if len(heard) < len(said) and said.startswith(heard) and not ends:
            return None
        if heard.startswith(said[:_OPENING]):
            raise RefusedError(Refusal.RESTART)
        return 0
