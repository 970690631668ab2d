"""A `.env` file, as Node's `dotenv` reads it: it passes over what it does not understand."""

import re

from unbroken.setup.formats import Key, with_line, without

_ASSIGNMENT = re.compile(
    r"""(?<![^\r\n])[ \t]*(?:export[ \t]+)?(?P<name>[\w.-]+)(?:[ \t]*=|:[ \t])[ \t]*
    (?P<quote>["'`])?(?P<value>(?(quote)[\s\S]*?|(?:[^\#\r\n]*[^\#\s])?))(?(quote)(?P=quote))""",
    re.VERBOSE,
)


def parse(text: str) -> dict[str, str]:
    if "\0" in text:
        raise ValueError("it is not UTF-8 text")
    return {name: match["value"] for name, match in _assignments(text).items()}


def put(text: str, key: Key, value: str) -> str:
    if match := _assignments(text).get(key[0]):
        return text[: match.start("value")] + value + text[match.end("value") :]
    return with_line(text, f"{key[0]}={value}")


def drop(text: str, key: Key) -> str:
    return without(text, *_assignments(text)[key[0]].span())


def _assignments(text: str) -> dict[str, re.Match[str]]:
    return {match["name"]: match for match in _ASSIGNMENT.finditer(text)}
