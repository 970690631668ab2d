"""Thinking that a server leaves in the text, between `<think>` and `</think>`. A tag can span events."""

from unbroken.dialects.markers import after_seal
from unbroken.recovery.events import DELTA, METADATA, TEXT, THINKING

OPENING, CLOSING_TAG = "<think>", "</think>"
_LONGEST_START = 64


class InlineThinking:
    """Reads one text from its start, until it is `past` any thinking."""

    def __init__(self) -> None:
        self.past = self.inside = False
        self._unsure = ""

    def take(self, piece: str) -> tuple[int, str]:
        """The labels of the next piece, and the text that it adds. With no label, a tag may be under way."""
        if self.past:
            return TEXT | DELTA, piece
        said, self._unsure = self._unsure + piece, ""
        if not self.inside:
            if _may_open(said):
                self._unsure = said
                return 0, ""
            self.inside = said.lstrip().startswith(OPENING)
        if not self.inside:
            self.past = True
            return TEXT | DELTA, said
        _, closed, text = said.partition(CLOSING_TAG)
        if closed:
            self.past, self.inside = True, False
            return METADATA | (TEXT | DELTA if text.strip() else 0), text if text.strip() else ""
        last = said[said.rfind("<") :]
        self._unsure = last if CLOSING_TAG.startswith(last) else ""
        return 0 if self._unsure else THINKING | DELTA, ""

    @property
    def withheld(self) -> str:
        """What looked like the start of a tag, and is text if no more comes."""
        return "" if self.inside else self._unsure


class Rejoined:
    """Makes a retry go on inside the tag that a cut left open, since clients look for only one."""

    def __init__(self) -> None:
        self.done = False
        self._unsure = ""

    def take(self, piece: str, text_ends: bool) -> str:
        said, self._unsure = self._unsure + piece, ""
        if _may_open(said) and not text_ends:
            self._unsure = said
            return ""
        self.done = True
        before, tag, after = said.partition(OPENING)
        return after if tag and not before.strip() else f"{CLOSING_TAG}\n\n{said}"


def without_inline_fragments(content: str) -> str:
    """For a message that comes back. Some clients put any reasoning in tags ahead of the text."""
    thinking, closing, text = content.partition(CLOSING_TAG)
    fresh = after_seal(thinking) if content.lstrip().startswith(OPENING) and closing else None
    if fresh is None:
        return content
    return f"{OPENING}\n{fresh.lstrip(chr(10))}{CLOSING_TAG}{text}" if fresh else text.lstrip()


def _may_open(start: str) -> bool:
    return len(start) < _LONGEST_START and OPENING[:-1].startswith(start.lstrip())
