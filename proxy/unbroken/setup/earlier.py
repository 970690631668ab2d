"""The `setup` of 0.2.0 wrote base URLs into the agents' files. Its ledger says what they were before."""

import os
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path

import msgspec
from msgspec.structs import replace

from unbroken import folders
from unbroken.agents import Session
from unbroken.setup import SetupError, files
from unbroken.setup.files import Change
from unbroken.setup.reverting import Key, Settings

PROXY = "unbroken"
"""Who owns the proxy's own configuration in the ledger."""


class Edit(msgspec.Struct, frozen=True):
    key: Key
    before: str | None
    after: str
    sections: int = 0
    """How many of the sections around it were added."""


class Entry(msgspec.Struct, frozen=True):
    owner: str
    original: bytes | None
    """The file without the edits, or None if `setup` made it."""
    written: str
    """The SHA-256 of what it left."""
    edits: list[Edit]
    shell: dict[str, str] = {}
    """The shell's variables that the edits rest on: a gateway's URL, or "set" for a key."""

    def unexported_gateways(self, environ: Mapping[str, str]) -> list[str]:
        return [name for name, value in self.shell.items() if "://" in value and not environ.get(name)]


class Ledger:
    """Every method may raise `SetupError`."""

    def __init__(self) -> None:
        self._path = folders.state() / "setup.json"
        content = os.path.exists(self._path) and files.read(self._path)  # the home may be another user's
        try:
            self._entries = msgspec.json.decode(content or b"{}", type=dict[str, Entry])
        except msgspec.DecodeError:
            raise SetupError(
                f"{files.short(self._path)} is damaged, so what an earlier setup changed is unknown; "
                "remove it, and any base URL of the proxy from your agents' settings"
            ) from None

    @property
    def agents(self) -> list[str]:
        return sorted({entry.owner for entry in self._entries.values()} - {PROXY})

    def entries(self, owner: str) -> dict[Path, Entry]:
        return {Path(path): entry for path, entry in self._entries.items() if entry.owner == owner}

    def forget(self, path: Path) -> None:
        if self._entries.pop(str(path), None):
            files.write(self._path, msgspec.json.encode(self._entries) if self._entries else None)


def taking_back(path: Path, entry: Entry) -> Change:
    """What the user has changed since stays. Raises `SetupError`."""
    old = files.read(path)
    if old is None:
        return Change(path, None, None)
    settings, details = Settings(path, old), []
    is_as_written = sha256(old).hexdigest() == entry.written
    for edit in _still_there(settings, entry):
        details.append(f"{'.'.join(edit.key)} {'goes' if edit.before is None else 'is yours again'}")
        if not is_as_written:
            _revert(settings, edit)
    new = entry.original if is_as_written else settings.content
    if new != old and files.is_read_only(path):
        raise SetupError(f"{files.short(path)}: it is read-only")
    return Change(path, old, new, details)


def _still_there(settings: Settings, entry: Entry) -> list[Edit]:
    """The last comes first, since an earlier one may have added its section."""
    return [edit for edit in reversed(entry.edits) if settings.get(edit.key) == edit.after]


def _revert(settings: Settings, edit: Edit) -> None:
    settings.revert(edit.key, edit.before)
    for added in range(1, edit.sections + 1):
        if settings.get(section := edit.key[:-added]) == {}:
            settings.revert(section, None)


def without_old_edits(session: Session, environ: Mapping[str, str]) -> Session:
    """For `run`: the agent goes where it would if those edits were gone. Raises `SetupError`."""
    own: dict[str, str] = {}
    movable = {name: url for name, url in session.base_urls.items() if name not in session.fixed}
    for path, entry in Ledger().entries(session.agent).items():
        for edit in _still_there(Settings(path, files.read(path) or b""), entry):
            settings = [name for name, url in movable.items() if url == edit.after]
            own |= dict.fromkeys(settings, edit.before or "")
            if edit.before is None and (variable := _in_doubt(edit, entry, bool(settings), environ)):
                raise SetupError(
                    f"an earlier setup put a base URL in {files.short(path)} while {variable} had another "
                    f"value, so your key could go to the wrong host; run `unbroken setup {session.agent}`"
                )
    return replace(session, base_urls=session.base_urls | own, overridden=frozenset(own))


def _in_doubt(edit: Edit, entry: Entry, is_overridden: bool, environ: Mapping[str, str]) -> str | None:
    """The variable that leaves it unclear which host the key in this shell belongs to."""
    if is_overridden:
        return next(iter(entry.unexported_gateways(environ)), None)
    name = edit.key[-1]
    hides_a_variable = edit.key[0] == "env" and "://" in edit.after
    return name if hides_a_variable and environ.get(name) != entry.shell.get(name) else None
