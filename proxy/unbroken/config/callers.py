"""The `access_tokens` key: callers by name, each with the tokens that it may send."""

import re

from unbroken.config import values
from unbroken.config.model import Secret
from unbroken.config.nodes import Node


def read_callers(section: Node, unnamed: Secret | None) -> dict[str, tuple[Secret, ...]]:
    """`unnamed` is `access_token`."""
    callers = {}
    owners = {unnamed: "access_token"}
    for name, node in section.entries().items():
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,62}", name):
            node.fail("cannot name a caller; use up to 63 letters, digits, '.', '_', '@' and '-'")
        callers[name] = tuple(token for item in node.items() for token in _tokens(item))
        if not callers[name]:
            node.fail("has no token; give it one, or remove the caller")
        for token in callers[name]:
            if owners.setdefault(token, name) != name or token == unnamed:
                node.fail(f"has the same token as {owners[token]}; give each caller its own")
    if not callers:  # as when the last caller is removed, which must not open the proxy to everyone
        section.fail("is empty; add a line like 'ci: ${CI_TOKEN}', or remove it to need no token")
    return callers


def _tokens(node: Node) -> list[Secret]:
    if node.is_value:
        return [node.read(values.secret)]
    entries = node.entries()
    if entries.keys() != {"file"}:
        node.fail("takes a token, a list of tokens, or {file: PATH}")
    return entries["file"].read_file(values.secrets_in)
