"""JSON with comments and trailing commas. Both are blanked in place, so `json` can give every position."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from unbroken.setup.formats import Key, nested, newline_of, without

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_COMMENT = re.compile(rf"({_STRING})|//[^\r\n]*|/\*[\s\S]*?\*/")
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*[}}\]])")
_PUNCTUATION = re.compile(r"[\s,:]*")
_REST_OF_LINE = re.compile(r"[ \t]*(,?)[ \t]*(?://[^\r\n]*)?(?=\r?\n)")
_DECODER = json.JSONDecoder()


class _Member(NamedTuple):
    name: str
    start: int
    value: int
    end: int


def parse(text: str) -> Any:
    plain = _plain(text)
    try:
        return json.loads(plain) if plain.strip() else {}
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON (line {error.lineno}, column {error.colno})") from None


def put(text: str, key: Key, value: str) -> str:
    if not _plain(text).strip():
        text += newline_of(text) * bool(text.strip()) + "{}" + newline_of(text)
    plain = _plain(text)
    position = plain.index("{")
    for depth, name in enumerate(key):
        members = list(_members(plain, position))
        found = {member.name: member for member in members}.get(name)
        if found is None:
            return _appended(text, position, members, nested(key[depth:], value))
        position, end = found.value, found.end
    return text[:position] + json.dumps(value, ensure_ascii=False) + text[end:]


def drop(text: str, key: Key) -> str:
    plain = _plain(text)
    position = plain.index("{")
    for name in key:
        members = list(_members(plain, position))
        found = {member.name: member for member in members}[name]
        position = found.value
    uncommented = _blanked(_COMMENT, text)
    if comma := re.compile(r"\s*,").match(uncommented, found.end):
        return without(text[: comma.end() - 1] + text[comma.end() :], found.start, found.end)
    text = without(text, found.start, found.end)
    if len(members) == 1:
        return text
    before = uncommented.index(",", members[-2].end)
    on_its_line = (
        not text[before + 1 : found.start].strip(" ") and "\n" not in uncommented[before : found.start]
    )
    return text[:before] + text[found.start if on_its_line else before + 1 :]


def _appended(text: str, brace: int, members: list[_Member], addition: dict[str, Any]) -> str:
    newline = newline_of(text)
    step = unit[1] if (unit := re.search(r'(?m)^([ \t]+)"', text)) else "  "

    def lines(indent: str) -> str:
        written = json.dumps(addition, indent=step, ensure_ascii=False).split("\n")[1:-1]
        return "".join(newline + indent + line.removeprefix(step) for line in written)

    if not members:
        indent = _indent_at(text, brace)
        closing = "" if _REST_OF_LINE.match(text, brace + 1) else newline + indent
        return text[: brace + 1] + lines(indent + step) + closing + text[brace + 1 :]
    last = members[-1]
    rest = _REST_OF_LINE.match(text, last.end)
    if rest is None or "\n" not in text[brace : last.start]:
        return f"{text[: last.end]}, {json.dumps(addition, ensure_ascii=False)[1:-1]}{text[last.end :]}"
    added = "," * (not rest[1]) + rest[0] + lines(_indent_at(text, last.start)) + rest[1]
    return text[: last.end] + added + text[rest.end() :]


def _members(plain: str, brace: int) -> Iterator[_Member]:
    start = _next(plain, brace + 1)
    while plain[start] != "}":
        name, after_name = _DECODER.raw_decode(plain, start)
        value = _next(plain, after_name)
        _, end = _DECODER.raw_decode(plain, value)
        yield _Member(name, start, value, end)
        start = _next(plain, end)


def _next(plain: str, position: int) -> int:
    return match.end() if (match := _PUNCTUATION.match(plain, position)) else position


def _indent_at(text: str, position: int) -> str:
    line = text[text.rfind("\n", 0, position) + 1 : position]
    return line[: len(line) - len(line.lstrip())]


def _plain(text: str) -> str:
    return _blanked(_TRAILING_COMMA, _blanked(_COMMENT, text))


def _blanked(pattern: re.Pattern[str], text: str) -> str:
    return pattern.sub(lambda match: match[1] or re.sub(r"[^\n]", " ", match[0]), text)
