"""The marked line that puts the shims first on PATH, in the start-up files of bash, zsh and fish."""

import os
import re
import shlex
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from unbroken import folders
from unbroken.setup import SetupError, shims

_MARK = "# unbroken setup"
_OUR_LINE = re.compile(
    rb"(?m)^(?P<lead>[^#\n]*?)(?:export|set -gx) PATH\b.* %s[ \t]*(?P<end>\r?(?:\n|\Z))" % _MARK.encode()
)
_COMMENT = re.compile(rb"(?m)(?:^|\s)#.*")
_NEEDS_A_COMMAND = re.compile(rb"(?m)(?:(?:^|;)[ \t]*(?:then|else|do)|[{(]|&&|\|\|)[\s\\]*\Z")
_BASH_LOGIN_FILES = (".bash_profile", ".bash_login", ".profile")
_ZSH_TIME = 10


def startup_files() -> list[Path]:
    """Those of the user's own shell, and of each other shell that has one."""
    home, own = folders.home(), Path(os.environ.get("SHELL", "")).name
    # A login bash reads only the first of these. It often reads .bashrc and then puts ~/.local/bin first.
    login = next((home / name for name in _BASH_LOGIN_FILES if (home / name).exists()), home / ".profile")
    by_shell = {
        "bash": [home / ".bashrc", login],
        "zsh": [_zdotdir() / ".zshrc"],
        "fish": [Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config", "fish", "config.fish")],
    }
    paths = (path for shell, paths in by_shell.items() for path in paths if shell == own or path.exists())
    return list({path.resolve(): path.absolute() for path in paths}.values())


def _zdotdir() -> Path:
    """It is usually set in ~/.zshenv and not exported, so only zsh can tell."""
    answer = ""
    if zsh := shutil.which("zsh"):
        with suppress(OSError, subprocess.SubprocessError):
            ask = [zsh, "-c", r'printf "\0%s\0" "$ZDOTDIR"']
            done = subprocess.run(ask, stdin=subprocess.DEVNULL, capture_output=True, timeout=_ZSH_TIME)
            answer = "".join(os.fsdecode(done.stdout).split("\0")[1:2])
    return Path(answer or os.environ.get("ZDOTDIR") or folders.home())


def line_for(path: Path) -> str:
    """It says $HOME, since people share these files between machines."""
    folder, home = shims.folder(), folders.home()
    if re.search(r"[:\r\n]", str(folder)):
        raise SetupError(f"{folder} cannot be put on PATH; set XDG_DATA_HOME to a path with no colon")
    start, rest = (
        ('"$HOME"', f"/{folder.relative_to(home)}") if folder.is_relative_to(home) else ("", str(folder))
    )
    if path.suffix == ".fish":
        escaped = re.sub(r"['\\]", r"\\\g<0>", rest)
        return f"set -gx PATH {start}'{escaped}' $PATH {_MARK}"
    return f'export PATH={start}{shlex.quote(rest)}:"$PATH" {_MARK}'


def has_line(content: bytes) -> bool:
    return bool(_OUR_LINE.search(content))


def ends_with_line(content: bytes) -> bool:
    return any(match.end() == len(content) for match in _OUR_LINE.finditer(content))


def lacks_last_newline(content: bytes) -> bool:
    return content[-1:] not in (b"", b"\n")


def with_line(content: bytes, line: str) -> bytes:
    """The line comes last, so that no other puts a folder ahead of ours. A shell would take a CR for text."""
    if any(match["lead"] or _cannot_go(match) for match in _OUR_LINE.finditer(content)):
        return content  # the user has put it under a condition
    content = _OUR_LINE.sub(b"", content)
    return content + b"\n" * lacks_last_newline(content) + os.fsencode(line) + b"\n"


def without_line(content: bytes, had_no_last_newline: bool) -> bytes:
    rest = _OUR_LINE.sub(lambda match: match.expand(rb"\g<lead>:\g<end>") * _cannot_go(match), content)
    return rest.removesuffix(b"\n") if had_no_last_newline and ends_with_line(content) else rest


def _cannot_go(line: re.Match[bytes]) -> bool:
    """Whether the shell needs some command in its place, as after `then`."""
    code_before = _COMMENT.sub(b"", line.string[: line.start()])
    return bool(line["lead"].strip() or _NEEDS_A_COMMAND.search(code_before))
