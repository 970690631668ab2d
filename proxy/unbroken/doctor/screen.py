"""Enough of a terminal to tell which words a user can see or scroll back to. Every character is one wide."""

import re
from codecs import getincrementaldecoder

_TOKEN = re.compile(
    r"""\x1b\[(?P<private>[<=>?]?)(?P<numbers>[0-9;:]*)[ -/]*(?P<final>[@-~])
    | \x1b[\]P_^X][^\x07\x1b]*(?:\x07|\x1b\\)
    | \x1b[ -/]*[0-OQ-WYZ\\`-~]
    | [^\x1b]""",
    re.VERBOSE,
)
_UNFINISHED = re.compile(r"\x1b(?:\[[0-?]*[ -/]*|[\]P_^X][^\x07\x1b]*\x1b?|[ -/]*)\Z")


class Screen:
    def __init__(self, rows: int, columns: int) -> None:
        self._height, self._width = rows, columns
        self._lines = self._blank(rows)
        self._history: list[list[str]] = []
        self._main: list[list[str]] | None = None
        self._row = self._column = self._top = 0
        self._bottom, self._saved = rows - 1, (0, 0)
        self._decoder, self._pending = getincrementaldecoder("utf-8")("replace"), ""

    @property
    def text(self) -> str:
        return "\n".join("".join(line).rstrip() for line in (*self._history, *self._lines)).strip("\n")

    def feed(self, data: bytes) -> bytes:
        """Returns the terminal's answers, for which programs wait when they start."""
        text, self._pending, answers = self._pending + self._decoder.decode(data), "", ""
        if unfinished := _UNFINISHED.search(text):
            text, self._pending = text[: unfinished.start()], unfinished[0]
        for token in _TOKEN.finditer(text):
            if token["final"]:
                numbers = [int(n or 0) for n in re.split("[;:]", token["numbers"])]
                answers += self._control(token["private"] + token["final"], *numbers) or ""
            else:
                self._type(token[0])
        return answers.encode()

    def _type(self, token: str) -> None:
        match token:
            case "\r":
                self._column = 0
            case "\n" | "\x1bD":
                self._step(1, self._bottom)
            case "\x1bM":
                self._step(-1, self._top)
            case "\b":
                self._move(self._row, self._column - 1)
            case "\t":
                self._move(self._row, self._column // 8 * 8 + 8)
            case "\x1b7":
                self._saved = self._row, self._column
            case "\x1b8":
                self._move(*self._saved)
            case _ if token >= " ":
                if self._column == self._width:
                    self._column = 0
                    self._step(1, self._bottom)
                self._lines[self._row][self._column] = token
                self._column += 1

    def _control(self, name: str, first: int, second: int = 0, *_: int) -> str | None:
        row, column, count = self._row, self._column, first or 1
        places = {
            "A": (row - count, column),
            "B": (row + count, column),
            "d": (count - 1, column),
            "C": (row, column + count),
            "D": (row, column - count),
            "G": (row, count - 1),
            "E": (row + count, 0),
            "F": (row - count, 0),
            "u": self._saved,
            **dict.fromkeys("Hf", (count - 1, second - 1)),
        }
        match name:
            case _ if name in places:
                self._move(*places[name])
            case "s":
                self._saved = row, column
            case "r":
                self._bottom = min(second or self._height, self._height) - 1
                self._top = min(count - 1, self._bottom)
                self._move(0, 0)
            case "S" | "T":
                self._scroll(self._top, count if name == "S" else -count)
            case "M" | "L" if self._top <= row <= self._bottom:
                self._scroll(row, count if name == "M" else -count, remembered=False)
            case "X":
                self._erase(column, column + count)
            case "J" if first == 3:
                self._history.clear()
            case "K" | "J":
                self._erase(0 if first else column, column + 1 if first == 1 else self._width)
                for other in range(self._height) if name == "J" else ():
                    if first == 2 or (other < row if first else other > row):
                        [self._lines[other]] = self._blank(1)
            case "?h" if first == 1049 and self._main is None:
                self._main, self._lines, self._saved = self._lines, self._blank(self._height), (row, column)
            case "?l" if first == 1049 and self._main is not None:
                self._lines = self._main
                self._main = None
                self._move(*self._saved)
            case "n" if first == 6:
                return f"\x1b[{row + 1};{column + 1}R"
            case "c":
                return "\x1b[?1;2c"
        return None

    def _move(self, row: int, column: int) -> None:
        self._row, self._column = min(max(row, 0), self._height - 1), min(max(column, 0), self._width - 1)

    def _step(self, direction: int, margin: int) -> None:
        if self._row == margin:
            self._scroll(self._top, direction)
        else:
            self._row = min(max(self._row + direction, 0), self._height - 1)

    def _scroll(self, top: int, up: int, remembered: bool = True) -> None:
        region = self._lines[top : self._bottom + 1]
        fresh = self._blank(min(abs(up), len(region)))
        if up > 0 and top == 0 and remembered and self._main is None:
            self._history += region[:up]
        self._lines[top : self._bottom + 1] = region[up:] + fresh if up > 0 else fresh + region[:up]

    def _erase(self, start: int, end: int) -> None:
        line = self._lines[self._row]
        line[start:end] = " " * len(line[start:end])

    def _blank(self, rows: int) -> list[list[str]]:
        return [[" "] * self._width for _ in range(rows)]
