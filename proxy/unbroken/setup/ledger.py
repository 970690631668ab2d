"""What `setup` has changed in each file, so that it can see the user's own values, and put them back."""

from hashlib import sha256
from pathlib import Path

import msgspec
from platformdirs import user_state_path

from unbroken.setup import SetupError, files
from unbroken.setup.files import Settings
from unbroken.setup.formats import Key


class Edit(msgspec.Struct, frozen=True):
    key: Key
    before: str | None
    after: str
    sections: int = 0
    """How many of the sections around it we added."""


class Entry(msgspec.Struct, frozen=True):
    owner: str
    original: bytes | None
    """The file without our edits, or None if we made it."""
    written: str
    """The SHA-256 of what we left."""
    edits: list[Edit]
    shell: dict[str, str] = {}
    """The variables that they rest on, which the next shell may lack."""


class Change(msgspec.Struct, frozen=True):
    path: Path
    old: bytes | None
    new: bytes | None
    entry: Entry | None
    """What the ledger says afterwards."""

    def differences(self) -> list[tuple[Key, str | None, str | None]]:
        old, new = (_leaves(Settings(self.path, content).values) for content in (self.old, self.new))
        return [(key, old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)]


class Ledger:
    """Its file is private, since the originals may hold keys. Every method may raise `SetupError`."""

    def __init__(self) -> None:
        self._path = user_state_path("unbroken", appauthor=False) / "setup.json"
        try:
            self._entries = msgspec.json.decode(files.read(self._path) or b"{}", type=dict[str, Entry])
        except msgspec.DecodeError:
            raise SetupError(
                f"{files.short(self._path)} is damaged, so what setup changed is unknown; "
                "remove it, and any base URL of the proxy from your agents' settings"
            ) from None

    def paths(self, owner: str) -> list[Path]:
        return [Path(path) for path, entry in self._entries.items() if entry.owner == owner]

    def shell(self, owner: str) -> dict[str, str]:
        entries = (entry for entry in self._entries.values() if entry.owner == owner)
        return {name: value for entry in entries for name, value in entry.shell.items()}

    def users_own(self, path: Path) -> Settings:
        """A file as it would be without us."""
        return Settings(path, self._without_ours(path, files.read(path)))

    def still_ours(self, settings: Settings) -> dict[Key, str]:
        entry = self._entries.get(str(settings.path))
        return {e.key: e.after for e in (entry.edits if entry else ()) if settings.get(e.key) == e.after}

    def change(
        self, owner: str, path: Path, wanted: dict[Key, str], shell: dict[str, str] | None = None
    ) -> Change | None:
        """What makes `wanted` our only edits to a file. None if they are that already."""
        old = files.read(path)
        new = original = self._without_ours(path, old)
        settings, edits = Settings(path, original), []
        for key, value in wanted.items():
            if (before := settings.get(key)) != value:
                sections = sum(settings.get(key[:depth]) is None for depth in range(1, len(key)))
                edits.append(Edit(key, before, value, sections))
                settings.set(key, value)
                new = settings.content
        entry = Entry(owner, original, _digest(new), edits, shell or {}) if edits else None
        change = Change(path, old, new, entry)
        if not change.differences():
            return Change(path, old, old, None) if not edits and str(path) in self._entries else None
        files.require_writable(path)
        return change

    def apply(self, change: Change) -> None:
        if files.read(change.path) != change.old:
            raise SetupError(f"{files.short(change.path)}: it has changed meanwhile; run this again")
        earlier = self._entries
        if change.entry:  # first, so that a crash leaves no edit that we do not know of
            self._save(earlier | {str(change.path): change.entry})
        try:
            if change.new != change.old:
                files.write(change.path, change.new)
        except SetupError:
            self._save(earlier)
            raise
        if not change.entry:
            self._save({path: entry for path, entry in self._entries.items() if path != str(change.path)})

    def _without_ours(self, path: Path, content: bytes | None) -> bytes | None:
        entry = self._entries.get(str(path))
        if entry is None or content is None:
            return content
        if _digest(content) == entry.written:
            return entry.original
        settings = Settings(path, content)
        for edit in reversed(entry.edits):
            if settings.get(edit.key) == edit.after:  # else the user has made it their own
                settings.set(edit.key, edit.before)
            for added in range(1, edit.sections + 1):
                section = edit.key[:-added]
                if section in _leaves(settings.values) and not settings.get(section):
                    settings.set(section, None)
        return settings.content

    def _save(self, entries: dict[str, Entry]) -> None:
        files.write(self._path, msgspec.json.encode(entries) if entries else None)
        self._entries = entries


def _digest(content: bytes | None) -> str:
    return sha256(content or b"").hexdigest()


def _leaves(values: object, key: Key = ()) -> dict[Key, str | None]:
    """Every value that is no section with content, as None unless it is a string."""
    if not (isinstance(values, dict) and values):
        return {key: values if isinstance(values, str) else None}
    return {k: v for name, value in values.items() for k, v in _leaves(value, (*key, str(name))).items()}
