import re
import tomllib
from typing import Any

from unbroken.dialects.jsontext import dig
from unbroken.setup.formats import Key, newline_of


def parse(text: str) -> Any:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"\(at ([^()]*)\)$", str(error))
        raise ValueError("it is not valid TOML" + (f" ({place[1]})" if place else "")) from None


def put(text: str, key: Key, value: str) -> str:
    import tomlkit  # `run` only ever parses

    if len(key) == 1 and key[0] not in parse(text):
        # The very top is outside every table, and parts no comment from what it describes.
        return f"{key[0]} = {tomlkit.string(value).as_string()}{newline_of(text)}{text}"
    document = tomlkit.parse(text)
    dig(document, *key[:-1])[key[-1]] = value
    return str(document.as_string())


def drop(text: str, key: Key) -> str:
    import tomlkit

    document = tomlkit.parse(text)
    del dig(document, *key[:-1])[key[-1]]
    return str(document.as_string())
