"""The proxy as a service of the user's, which starts at login and again whenever it ends."""

import os
import plistlib
import re
import shutil
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path

from unbroken import folders
from unbroken.setup import SetupError, files

DRAIN = 30  # a logout must not wait for the usual ten minutes
_STOP = DRAIN + 10


def config_path() -> Path:
    return folders.config() / "unbroken.yaml"


def _command() -> list[str]:
    serve = ["serve", "--config", str(config_path()), "--drain", f"{DRAIN}s", "--drain-accept", "0"]
    return [sys.executable, "-P", "-m", "unbroken", *serve, "--log-format", "text"]


class Service(ABC):
    """Every method may raise `SetupError`."""

    paths: tuple[Path, ...]
    """Its definition comes first."""
    logs: str
    """The command that shows them."""

    @property
    def installed(self) -> bool:
        return self.paths[0].exists()

    def is_current(self, variables: Mapping[str, str]) -> bool:
        return tuple(map(files.read, self.paths)) == self.contents(variables)

    def install(self, variables: Mapping[str, str]) -> None:
        for path, content in zip(self.paths, self.contents(variables), strict=True):
            files.write(path, content)
        self.restart()

    @abstractmethod
    def contents(self, variables: Mapping[str, str]) -> tuple[bytes, ...]:
        """For each of `paths`."""

    @abstractmethod
    def running(self) -> bool: ...

    @abstractmethod
    def restart(self) -> None:
        """With its files as they are now."""

    @abstractmethod
    def remove(self) -> None: ...

    def _delete(self) -> None:
        for path in self.paths:
            files.write(path, None)


class Systemd(Service):
    logs = "journalctl --user --unit unbroken"
    _UNIT = "unbroken.service"

    def __init__(self) -> None:
        folder = Path(os.environ.get("XDG_CONFIG_HOME") or folders.home() / ".config", "systemd", "user")
        self.paths = folder / self._UNIT, config_path().with_name("service.env")

    def contents(self, variables: Mapping[str, str]) -> tuple[bytes, ...]:
        program, *words = (_quoted(word.replace("%", "%%"), '\\"') for word in _command())
        unit = [
            "# `unbroken setup` rewrites this file. To change it, use `systemctl --user edit unbroken`.",
            "[Unit]",
            "Description=unbroken, which recovers AI agents' cut streams",
            "StartLimitIntervalSec=0",
            "\n[Service]",
            f"ExecStart={program} {' '.join(words).replace('$', '$$')}",
            f"EnvironmentFile={str(self.paths[1]).replace('%', '%%')}",  # a proxy's URL can hold a password
            "Restart=always",
            "RestartSec=1",
            f"TimeoutStopSec={_STOP}",
            "\n[Install]",
            "WantedBy=default.target",
        ]
        environment = [name + "=" + _quoted(value, '\\"$`') for name, value in variables.items()]
        return tuple(os.fsencode("".join(f"{line}\n" for line in lines)) for lines in (unit, environment))

    def running(self) -> bool:
        return _run("systemctl", "--user", "is-active", self._UNIT, check=False).strip() == "active"

    def restart(self) -> None:
        _run("systemctl", "--user", "daemon-reload")
        _run("systemctl", "--user", "enable", self._UNIT)
        _run("systemctl", "--user", "restart", self._UNIT)

    def remove(self) -> None:
        _run("systemctl", "--user", "disable", "--now", self._UNIT, check=self.running())
        self._delete()
        _run("systemctl", "--user", "daemon-reload", check=False)


class Launchd(Service):
    _LABEL = "local.unbroken"

    def __init__(self) -> None:
        self.paths = (folders.home() / "Library" / "LaunchAgents" / f"{self._LABEL}.plist",)
        self._log = folders.home() / "Library" / "Logs" / "unbroken.log"
        self.logs = f"tail {files.short(self._log)}"
        self._domain = f"gui/{os.getuid()}"
        self._target = f"{self._domain}/{self._LABEL}"

    def contents(self, variables: Mapping[str, str]) -> tuple[bytes, ...]:
        job = {
            "Label": self._LABEL,
            "ProgramArguments": _command(),
            "EnvironmentVariables": dict(variables),
            "KeepAlive": True,
            "RunAtLoad": True,
            "ThrottleInterval": 1,
            "ExitTimeOut": _STOP,
            "ProcessType": "Interactive",  # any other kind has its processor time and I/O throttled
            "StandardOutPath": str(self._log),
            "StandardErrorPath": str(self._log),
        }
        return (plistlib.dumps(job),)

    def running(self) -> bool:
        return "state = running" in self._state()

    def restart(self) -> None:
        self._unload()
        _run("launchctl", "enable", self._target)
        _run("launchctl", "bootstrap", self._domain, str(self.paths[0]))

    def remove(self) -> None:
        self._unload()
        self._delete()

    def _state(self) -> str:
        return _run("launchctl", "print", self._target, check=False)

    def _unload(self) -> None:
        """`bootout` can return while the job still drains, and `bootstrap` fails until it is gone."""
        deadline = time.monotonic() + _STOP + 5
        if "state = " in self._state():
            _run("launchctl", "bootout", self._target, check=False)
        while "state = " in self._state():
            if time.monotonic() > deadline:
                raise SetupError(f"`launchctl bootout {self._target}` did not stop the service")
            time.sleep(0.2)


def find_service() -> Service | None:
    if shutil.which("launchctl"):
        return Launchd()
    return Systemd() if shutil.which("systemctl") else None


def _quoted(word: str, special: str) -> str:
    return '"' + re.sub(f"[{re.escape(special)}]", r"\\\g<0>", word) + '"'


def _run(*command: str, check: bool = True) -> str:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_STOP + 20
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SetupError(f"`{' '.join(command)}` failed: {error}") from None
    if check and done.returncode:
        raise SetupError(f"`{' '.join(command)}` failed: {done.stderr.strip() or done.returncode}")
    return done.stdout
