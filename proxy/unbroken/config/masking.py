"""Keeps a key that was written in the wrong place out of the message about it, since that goes to logs."""

import re

from unbroken.config.values import is_credential

_WORD = re.compile(r"[\w+=-]+")
_LIKE_A_KEY = re.compile(r"^(?:sk-|gsk_|xai-|AIza)|(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{12}")
_ASSIGNMENT = re.compile(r"([\w-]+)[:=](?=[^\s'-])")  # but not ${API_KEY:-default}


def masked(message: str) -> str:
    """Hides the words that look like keys, and the rest of a quoted text from `api_key:` or the like on."""
    for assignment in _ASSIGNMENT.finditer(message):
        if is_credential(assignment[1]):
            _, quote, rest = message[assignment.end() :].partition("'")
            message = f"{message[: assignment.end()]}…{quote}{rest}"
            break
    return _WORD.sub(lambda word: "…" if _LIKE_A_KEY.search(word[0]) else word[0], message)
