"""What an attempt's events say about whether it is getting anywhere."""

from unbroken.recovery.events import ANSWER, DELTA, OUTPUT, PROVIDER_TOOL, TEXT, TOOL, UNKNOWN, Event
from unbroken.recovery.failures import Phase
from unbroken.recovery.roles import Reader

_ENDLESS = 16  # fewer are indentation, after which a provider may well be silent for long
_PHASES = (
    (PROVIDER_TOOL, Phase.PROVIDER_TOOL),
    (TOOL, Phase.TOOL),
    (TEXT | UNKNOWN, Phase.TEXT),
    (OUTPUT, Phase.THINKING),
)


def phase_of(last_output: int, thinking_open: bool) -> Phase:
    for labels, phase in _PHASES:
        if last_output & labels:
            return phase
    return Phase.THINKING if thinking_open else Phase.WAITING


class WhiteSpace:
    """It is neither an answer nor progress. Deltas are looked at only from a sample until one says more."""

    __slots__ = ("run", "watched")

    def __init__(self) -> None:
        self.watched = False
        self.run = 0
        """How many deltas in a row have been nothing else."""

    @property
    def endless(self) -> bool:
        return self.run >= _ENDLESS

    def weigh(self, event: Event, reader: Reader) -> None:
        piece = reader.piece(event) if event.labels & (DELTA | TOOL) else None
        self.watched = piece is not None and piece.isspace()
        self.run = self.run + 1 if self.watched else 0
        reader.ending.answered |= bool(event.labels & ANSWER) and not self.watched
