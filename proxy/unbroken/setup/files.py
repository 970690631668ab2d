"""A user's file: reading it, changing a value with proof that nothing else changed, and writing it."""

import os
import stat
import tempfile
from codecs import BOM_UTF8
from contextlib import suppress
from pathlib import Path
from typing import Any

from unbroken.dialects.jsontext import dig
from unbroken.setup import SetupError
from unbroken.setup.formats import Format, Key, block_yaml, dotenv, jsonc, toml

_FORMATS: dict[str, Format] = {".json": jsonc, ".jsonc": jsonc, ".toml": toml, ".yaml": block_yaml}


class Settings:
    """A file's content, which changes only in memory. Every method may raise `SetupError`."""

    def __init__(self, path: Path, content: bytes | None) -> None:
        self.path = path
        self._format: Format = _FORMATS.get(path.suffix, dotenv)
        self._mark = BOM_UTF8 if (content or b"").startswith(BOM_UTF8) else b""
        try:
            self._text = (content or b"").decode("utf-8-sig")
            self.values: dict[str, Any] = self._format.parse(self._text)
        except UnicodeDecodeError:
            raise SetupError(f"{short(path)}: it is not UTF-8 text") from None
        except ValueError as error:
            raise SetupError(f"{short(path)}: {error}") from None
        if not isinstance(self.values, dict):
            raise SetupError(f"{short(path)}: it is not an object of settings")

    @property
    def content(self) -> bytes:
        return self._mark + self._text.encode()

    def get(self, key: Key) -> Any:
        return dig(self.values, *key)

    def set(self, key: Key, value: str | None) -> None:
        """None removes it."""
        expected = section = self._format.parse(self._text)
        for name in key[:-1]:
            if not isinstance(section := section.setdefault(name, {}), dict):
                raise SetupError(f"{short(self.path)}: {name!r} is not an object of settings")
        if value is None:
            del section[key[-1]]
        else:
            section[key[-1]] = value
        with suppress(ValueError):
            edit = self._format
            text = edit.drop(self._text, key) if value is None else edit.put(self._text, key, value)
            if _filled(values := edit.parse(text)) == _filled(expected):
                self._text, self.values = text, values
                return
        raise SetupError(f"{short(self.path)}: {'.'.join(key)} cannot be changed in this layout")


def _filled(values: dict[str, Any]) -> dict[str, Any]:
    """YAML reads a section that has lost its last line as null."""
    return {name: {} if value is None else value for name, value in values.items()}


def read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise SetupError(f"{short(path)}: it cannot be read: {error.strerror}") from None


def write(path: Path, content: bytes | None) -> None:
    """All at once, through any symbolic link. A new file is private, and None removes the file."""
    target = path.resolve()
    try:
        if content is None:
            target.unlink(missing_ok=True)
        else:
            _replace(target, content)
    except OSError as error:
        raise SetupError(f"{short(path)}: it cannot be written: {error.strerror}") from None


def require_writable(path: Path) -> None:
    """Replacing a file would get past its mode, which says that its owner wants it left alone."""
    if path.exists() and not (path.stat().st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):
        raise SetupError(f"{short(path)}: it is read-only")


def _replace(target: Path, content: bytes) -> None:
    target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(prefix=f".{target.name}.", dir=target.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        with suppress(FileNotFoundError):
            old = target.stat()
            if hasattr(os, "chown"):
                os.chown(temporary, old.st_uid, old.st_gid)
            os.chmod(temporary, stat.S_IMODE(old.st_mode))
        os.replace(temporary, target)
    finally:
        Path(temporary).unlink(missing_ok=True)


def short(path: Path) -> str:
    return f"~/{path.relative_to(Path.home())}" if path.is_relative_to(Path.home()) else str(path)
