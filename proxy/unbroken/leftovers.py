"""Settings files that outlast their run, because an agent saves the path and will not start without it.

Each one's path ends in that of its run's folder. Once that folder is gone, the file is emptied.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from unbroken import folders

_EMPTY = "{}"
_KEPT_FOR = 90 * 24 * 3600


def _home() -> Path:
    return folders.state() / "settings"


def new_file(run: Path) -> Path:
    """Raises `OSError`."""
    for folder in (_home().parent, _home()):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    file = _home() / f"{run.relative_to(run.anchor)}.json"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.touch(0o600)
    return file


def sweep() -> None:
    for folder, _, names in os.walk(_home()):
        for file in (Path(folder, name) for name in names):
            with suppress(OSError):
                if Path(os.sep, file.relative_to(_home()).with_suffix("")).exists():
                    continue
                if (facts := file.stat()).st_size != len(_EMPTY):
                    file.write_text(_EMPTY)
                elif time.time() - facts.st_mtime > _KEPT_FOR:
                    file.unlink()
                    file.parent.rmdir()
