"""Shell scripts that have the agents' names, and start the real programs through `unbroken run`."""

import glob
import os
import shlex
import shutil
import sys
from pathlib import Path

from unbroken import folders, scripts
from unbroken.setup import files
from unbroken.setup.files import Change

LAUNCHER = "unbroken-run"
"""The shim for a program that is given as its first argument. The others all call it."""

_MARK = "# Made by `unbroken setup`.\n"
_MARK_WITHIN = 64
_SHIM = """\
# It starts the next {name} on PATH through `unbroken run`.
unbroken_path=$(set -f; IFS=:; for folder in $PATH; do
    [ "${{folder:-.}}/{name}" -ef "$0" ] || printf %s: "$folder"
done)
unbroken_agent=$(PATH=$unbroken_path/dev/null; command -v {name}) || {{
    echo "{name}: command not found" >&2
    exit 127
}}
# Another tool's wrapper may also start the next {name} on PATH, which is this one again.
export UNBROKEN_SHIMS="$UNBROKEN_SHIMS."
[ "${{#UNBROKEN_SHIMS}}" -lt 4 ] || PATH=${{unbroken_path%:}}
[ -x {launcher} ] || exec "$unbroken_agent" "$@"
exec {launcher} "$unbroken_agent" "$@"
"""
# A failed `exec` ends the shell, so Python is tried first. -E keeps a project's PYTHONPATH out of it.
_LAUNCHER = """\
# It runs its arguments through `unbroken run`, unless UNBROKEN_OFF=1.
[ "${{UNBROKEN_OFF:-0}}" = 0 ] || exec "$@"
unbroken_remedy={remedy}
{python} -I -P -S -c '' </dev/null >/dev/null 2>&1 || {{
    printf 'unbroken: this session is not protected: its Python cannot start; %s\\n' "$unbroken_remedy" >&2
    exec "$@"
}}
exec {python} -E -P -c '
import os, signal, sys
remedy = sys.argv.pop(1)
try:
    from unbroken.shim import prepare
    run = prepare(sys.argv[1:])
except Exception as error:
    why = f"{{error}}; {{remedy}}" if isinstance(error, ImportError) else error
    print("unbroken: this session is not protected:", why, file=sys.stderr, flush=True)
    for ignored_by_python in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv("/bin/sh", ["sh", "-c", "exec \\"$@\\"", "sh", *sys.argv[1:]])
run()
' "$unbroken_remedy" "$@"
"""


def folder() -> Path:
    """The same on macOS, whose usual place has a space in its name."""
    data = os.environ.get("XDG_DATA_HOME") or folders.home() / ".local/share"
    return Path(data, "unbroken/shims").absolute()


def installed() -> list[str]:
    names = glob.glob("*", root_dir=folder())  # unlike `Path.glob`, it bears a folder that is shut
    return sorted(name for name in names if name != LAUNCHER and _is_ours(folder() / name))


def real_program(name: str) -> str | None:
    """The program that the shell would start if there were no shim."""
    found = (shutil.which(name, path=place or os.curdir) for place in os.get_exec_path())
    return next((os.path.abspath(path) for path in found if path and not _is_ours(Path(path))), None)


def program_behind(command: str) -> str | None:
    """None unless `command` would start a shim."""
    found = shutil.which(command)
    return real_program(Path(found).name) if found and _is_ours(Path(found)) else None


def writing(name: str) -> Change:
    if name == LAUNCHER:
        remedy = f"run `unbroken setup` again, or delete {folder()}"
        script = _LAUNCHER.format(python=shlex.quote(sys.executable), remedy=shlex.quote(remedy))
    else:
        script = _SHIM.format(name=name, launcher=shlex.quote(str(folder() / LAUNCHER)))
    content = os.fsencode(scripts.head() + _MARK + script)
    return Change(folder() / name, files.read(folder() / name), content, mode=0o755)


def removing(name: str) -> Change:
    return Change(folder() / name, files.read(folder() / name), None)


def _is_ours(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return _MARK.strip().encode() in file.read(_MARK_WITHIN)
    except OSError:
        return False
