"""A user's files: reading one, and changing it."""

import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

import msgspec

from unbroken import folders
from unbroken.setup import SetupError


class Change(msgspec.Struct, frozen=True):
    """None stands for no file."""

    path: Path
    old: bytes | None
    new: bytes | None
    details: list[str] = []
    """For the user, who has yet to agree."""
    mode: int = 0o600
    """Of a new file."""

    def apply(self) -> None:
        if read(self.path) != self.old:
            raise SetupError(f"{short(self.path)}: it has changed meanwhile; run this again")
        if self.new != self.old:
            write(self.path, self.new, self.mode)


def read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise SetupError(f"{short(path)}: it cannot be read: {error.strerror}") from None


def write(path: Path, content: bytes | None, mode: int = 0o600) -> None:
    """Through any link. `mode` is for a new file, and None removes the file."""
    target = path.resolve()
    try:
        if content is None:
            target.unlink(missing_ok=True)
        elif target.exists() and target.stat().st_nlink > 1:
            _overwrite(target, content)
        else:
            _replace(target, content, mode)
    except OSError as error:
        raise SetupError(f"{short(path)}: it cannot be written: {error.strerror}") from None


def is_read_only(path: Path) -> bool:
    """Replacing a file would get past its mode, which says that its owner wants it left alone."""
    return path.exists() and not (path.stat().st_mode & stat.S_IWUSR and os.access(path, os.W_OK))


def _overwrite(target: Path, content: bytes) -> None:
    """A new file would part from the other hard links. It is never emptied, in case the disk is full."""
    with target.open("r+b") as file:
        file.write(content)
        file.truncate()


def _replace(target: Path, content: bytes, mode: int) -> None:
    target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(prefix=f".{target.name}.", dir=target.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        os.chmod(temporary, mode)
        with suppress(FileNotFoundError):
            old = target.stat()
            if hasattr(os, "chown"):
                os.chown(temporary, old.st_uid, old.st_gid)
            os.chmod(temporary, stat.S_IMODE(old.st_mode))
        os.replace(temporary, target)
    finally:
        Path(temporary).unlink(missing_ok=True)


def short(path: Path) -> str:
    home = folders.home()
    return f"~/{path.relative_to(home)}" if path.is_relative_to(home) and os.path.isdir(home) else str(path)
