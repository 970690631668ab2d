"""Does it work here: the machine's set-up (`checks`), and each installed agent against a cut (`trial`)."""

from enum import StrEnum

import msgspec


class Grade(StrEnum):
    OK = "ok"
    NOTE = "note"
    FAIL = "FAIL"


class Finding(msgspec.Struct, frozen=True):
    grade: Grade
    text: str
