"""Runs a command so that its terminal, its signals and its exit status are as they would be without us."""

import asyncio
import errno
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn


def _signals(*names: str) -> list[signal.Signals]:
    return [signal.Signals[name] for name in names if hasattr(signal, name)]


_FROM_KEYS = _signals("SIGINT", "SIGQUIT", "SIGTSTP")
_FROM_OTHERS = _signals("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


async def supervise(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Returns its exit code, or minus the signal that killed it. Raises `OSError` if it cannot start."""
    loop = asyncio.get_running_loop()

    def pass_on(number: int) -> None:
        # It shares our process group, so the terminal has signalled it too: twice would mean "quit".
        if child.returncode is None and not (number in _FROM_KEYS and _in_foreground()):
            os.kill(child.pid, number)

    for number in (*_FROM_KEYS, *_FROM_OTHERS):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup, which it must inherit
            signal.signal(number, lambda number, _: loop.call_soon_threadsafe(pass_on, number))
    line = windows_command(command) if sys.platform == "win32" else command
    child = subprocess.Popen(line, env=environment, close_fds=False)  # noqa: ASYNC220
    try:
        return await asyncio.to_thread(_wait, child)
    finally:
        for number in (*_FROM_KEYS, *_FROM_OTHERS):
            signal.signal(number, signal.SIG_IGN)  # we are about to end, and the status must stay its own


def windows_command(command: Sequence[str]) -> Sequence[str]:
    """Windows looks only for an `.exe`, and npm installs `.cmd` scripts, whose arguments cmd.exe reads."""
    program = shutil.which(command[0]) or ""
    if not program.lower().endswith((".cmd", ".bat")):
        return command
    words = [program, *command[1:]]
    if re.search(r"%.*%|[\r\n]", " ".join(words)):
        raise OSError(errno.EINVAL, "cmd.exe would change arguments with a line break or two '%' in them")
    doubled = (re.sub(r'\\+(?="|$)', r"\g<0>\g<0>", word).replace('"', '""') for word in words)
    return " ".join(f'"{word}"' for word in doubled)


def exit_like(status: int) -> NoReturn:
    """A shell stops a loop only for a command that died of SIGINT, not for one that exited with 130."""
    if -status in (signal.SIGINT, signal.SIGTERM):
        signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status if status >= 0 else 128 - status)


def _wait(child: subprocess.Popen[bytes]) -> int:
    if sys.platform == "win32":
        return child.wait()
    while os.WIFSTOPPED(status := os.waitpid(child.pid, os.WUNTRACED)[1]):
        if _in_foreground():  # the shell takes the terminal back only once we have stopped too
            signal.raise_signal(signal.SIGSTOP)
            os.kill(child.pid, signal.SIGCONT)
    child.returncode = os.waitstatus_to_exitcode(status)
    return child.returncode


def _in_foreground() -> bool:
    if sys.platform == "win32":
        return True  # a console tells every process of Ctrl-C
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
