"""Reads agents' command lines, settings and versions."""

import json
import math
import os
import re
import tomllib
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from unbroken import folders

Environment = Mapping[str, str]

VERSION = r"(\d{1,6})\.(\d{1,6})\.(\d{1,6})"

_NETWORK = re.compile(
    r"(?i:(https?|all|no)_proxy)|NODE_EXTRA_CA_CERTS|SSL_CERT_(FILE|DIR)|CODEX_CA_CERTIFICATE"
    r"|(REQUESTS|CURL|AWS)_CA_BUNDLE|CLAUDE_CODE_CLIENT_(CERT|KEY|KEY_PASSPHRASE)"
)
_URL = re.compile(r"(?i)https?://[^\s${}']+")
_STRING = r'("(?:[^"\\\n]|\\.)*")'
_COMMENT = re.compile(rf"{_STRING}|//[^\r\n]*|/\*[\s\S]*?\*/")
_TRAILING_COMMA = re.compile(rf"{_STRING}|,(?=\s*[}}\]])")
_ASSIGNMENT = re.compile(
    r"""(?<![^\r\n])[ \t]*(?:export[ \t]+)?(?P<name>[\w.-]+)(?:[ \t]*=|:[ \t])[ \t]*
    (?P<quote>["'`])?(?P<value>(?(quote)[\s\S]*?|(?:[^\#\r\n]*[^\#\s])?))(?(quote)(?P=quote))""",
    re.VERBOSE,
)
"""A line of a `.env` file, as Node's `dotenv` reads it."""


def version_in(match: re.Match[str]) -> tuple[int, ...]:
    return tuple(map(int, match.group(1, 2, 3)))


def options(arguments: Sequence[str]) -> Sequence[str]:
    """What comes before `--`."""
    return arguments[: arguments.index("--")] if "--" in arguments else arguments


def has_flag(arguments: Sequence[str], *flags: str) -> bool:
    return any(word.partition("=")[0] in flags for word in options(arguments))


def flag_values(arguments: Sequence[str], *flags: str) -> Iterator[tuple[int, str]]:
    """Each value of these flags, with the position of the word that holds it."""
    for position, word in enumerate(options(arguments)):
        name, equals, value = word.partition("=")
        if position and arguments[position - 1] in flags:
            yield position, word
        elif name in flags and equals:
            yield position, value
        elif word[:2] in flags and word[2:]:
            yield position, word[2:]


def flag_value(arguments: Sequence[str], *flags: str) -> str | None:
    """The last one given."""
    values = [value for _, value in flag_values(arguments, *flags)]
    return values[-1] if values else None


def home(environ: Environment) -> Path:
    return Path(environ.get("HOME") or folders.home())


def projects_files(*names: str, but: Iterable[Path], arguments: Sequence[str] = ()) -> list[Path]:
    """Those in the working folder and above it, nearest first. They are never a source of base URLs.

    `arguments` is for an agent that can be sent to another project: any path among them may lead to it.
    """
    own = {os.path.realpath(path) for path in but}
    words = (word.partition("=")[2] if word.startswith("-") else word for word in arguments)
    places = (Path(os.path.realpath(word)) for word in (os.curdir, *words) if _may_be_a_path(word))
    upwards = dict.fromkeys(folder for place in places for folder in (place, *place.parents))
    found = (folder / name for folder in upwards for name in names)
    return [path for path in found if os.path.isfile(path) and os.path.realpath(path) not in own]


def _may_be_a_path(word: str) -> bool:
    """Also that of a file which is yet to be made."""
    return os.path.exists(word) or os.path.isdir(os.path.dirname(word))


def text_in(path: Path) -> str:
    """Empty if it cannot be read. A password manager's named pipe is left for the agent."""
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
    except OSError:
        return ""


def plain_json(text: str) -> str:
    """With comments and trailing commas blanked, so that every position stays the same."""
    return _blanked(_TRAILING_COMMA, without_comments(text))


def without_comments(text: str) -> str:
    return _blanked(_COMMENT, text)


def _blanked(pattern: re.Pattern[str], text: str) -> str:
    return pattern.sub(lambda match: match[1] or re.sub(r"[^\n]", " ", match[0]), text)


def json_value(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def jsonc_in(path: Path) -> dict[str, Any]:
    return section(json_value(plain_json(text_in(path))))


def toml_table(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        return {}


def toml_in(path: Path) -> dict[str, Any]:
    return toml_table(text_in(path))


def dotenv(text: str) -> dict[str, str]:
    return {match["name"]: match["value"] for match in _ASSIGNMENT.finditer(text)}


def dotenv_in(*paths: Path) -> dict[str, str]:
    """Later files win."""
    return {name: value for path in paths for name, value in dotenv(text_in(path)).items()}


def section(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def last_listed(values: Iterable[object]) -> str:
    """The last name in these values, each of which may be a list with commas."""
    names = (name.strip() for value in values if isinstance(value, str) for name in value.split(","))
    return ["", *filter(None, names)][-1]


def at(value: Any, *keys: str) -> Any:
    return reduce(lambda inner, key: section(inner).get(key), keys, value)


def only(
    variables: Mapping[str, Any], names: Iterable[str], unless_in: Container[str] = ()
) -> dict[str, str]:
    return {
        name: variables[name]
        for name in names
        if isinstance(variables.get(name), str) and name not in unless_in
    }


def network_among(variables: Mapping[str, Any], unless_in: Container[str] = ()) -> dict[str, str]:
    """Those for proxies and certificates."""
    return only(variables, filter(_NETWORK.fullmatch, variables), unless_in)


def limits_among(settings: Mapping[str, Any], unit: float = 0.001) -> dict[str, float]:
    """Time-outs, in seconds. Zero, `false` or a word turns one off."""
    return {name: _positive(value) * unit for name, value in settings.items() if value not in (None, "")}


def _positive(value: object) -> float:
    return float(str(value)) or math.inf if re.fullmatch(r"\d+(\.\d*)?", str(value)) else math.inf


def urls_among(settings: Mapping[str, Any]) -> dict[str, str]:
    """One that the agent has yet to fill in, like `https://${HOST}`, is left out."""
    return {name: url for name, url in settings.items() if isinstance(url, str) and _URL.fullmatch(url)}
