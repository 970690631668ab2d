"""The proxy's own configuration, to which `setup` only ever adds lines."""

from typing import Any

import yaml

from unbroken.setup.formats import Key, newline_of, with_line, without


def parse(text: str) -> Any:
    try:
        return yaml.safe_load(text) or {}
    except yaml.YAMLError:
        raise ValueError("it is not valid YAML; `unbroken check` says where") from None


def put(text: str, key: Key, value: str) -> str:
    line = f"{key[-1]}: {value}"
    if len(key) == 1:
        return with_line(text, line)
    if key[0] not in parse(text):
        return with_line(with_line(text, f"{key[0]}:"), f"  {line}")
    name, section = _entry(text, key[:1])
    position = text.find("\n", name.end_mark.index) + 1
    return text[:position] + " " * section.start_mark.column + line + newline_of(text) + text[position:]


def drop(text: str, key: Key) -> str:
    name, value = _entry(text, key)
    return without(text, name.start_mark.index, value.end_mark.index)


def _entry(text: str, key: Key) -> tuple[yaml.Node, yaml.Node]:
    node: Any = yaml.compose(text, yaml.SafeLoader)
    for wanted in key:
        name, node = next(pair for pair in node.value if pair[0].value == wanted)
    return name, node
