"""Lets a command inside `unbroken run` see the user's own variables, not a port that ends with the run."""

import json
import os

_CHANGES = "UNBROKEN_RUN_CHANGES"


def undoable(environment: dict[str, str]) -> dict[str, str]:
    """With a note of what it changes, ahead of the notes of any run around this one."""
    changes = [(name, old, new) for name, new in environment.items() if (old := os.getenv(name)) != new]
    return environment | {_CHANGES: json.dumps(changes + json.loads(os.getenv(_CHANGES) or "[]"))}


def step_outside() -> None:
    """What the user has set since then stays."""
    for name, old, new in json.loads(os.environ.pop(_CHANGES, "") or "[]"):
        if os.getenv(name) == new:
            del os.environ[name]
            os.environ.update({} if old is None else {name: old})
