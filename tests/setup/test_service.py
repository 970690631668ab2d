"""The service, under stand-ins that start the real proxy from its files. No real manager runs here."""

import os
import plistlib
import socket
import subprocess

import pytest

from tests.support.laptop import SECRET
from tests.support.programs import program
from unbroken.setup import probe
from unbroken.setup.service import Launchd, Systemd

CLAUDE = ".claude/settings.json"
JOB = f"gui/{os.getuid()}/local.unbroken"
CALLS = {
    "systemctl": (
        ["--user daemon-reload", "--user enable unbroken.service", "--user restart unbroken.service"],
        ["--user disable --now unbroken.service", "--user daemon-reload"],
    ),
    "launchctl": (
        [f"enable {JOB}", f"bootstrap gui/{os.getuid()} {{}}/Library/LaunchAgents/local.unbroken.plist"],
        [f"bootout {JOB}"],
    ),
}


@pytest.mark.parametrize("manager", CALLS)
def test_it_is_started_once_and_removed(laptop, manager, monkeypatch):
    laptop.install_manager(manager)
    laptop.write(CLAUDE, "{}")
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:{SECRET}@127.0.0.1:1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    before, starting, removing = laptop.files(), *CALLS[manager]
    starting = [call.format(laptop.home) for call in starting]

    result = laptop.run("setup", "--yes")
    assert (result.exit_code, laptop.calls) == (0, starting)
    assert ("with your HTTPS_PROXY, NO_PROXY" in result.output, SECRET in result.output) == (True, False)
    [holder] = [laptop.home / name for name, content in laptop.files().items() if SECRET.encode() in content]
    assert holder.stat().st_mode & 0o777 == 0o600
    assert "Nothing to change." in laptop.run("setup").output
    report = laptop.run("doctor")
    assert report.exit_code == 0
    for words in ("ok    service", "answers on", "point at /anthropic", "through http://127.0.0.1:1\n"):
        assert words in report.output

    laptop.write(".codex/config.toml", 'openai_base_url = "https://gw.test/v1"')
    assert laptop.run("setup", "--yes").exit_code == 0
    assert ("to-gw-test" in probe.status_of(laptop.url).routes, laptop.calls) == (True, starting)
    laptop.run("setup", "--yes", "--undo", "codex")
    (laptop.home / ".codex/config.toml").unlink()
    assert probe.status_of(laptop.url)  # Claude Code still needs it

    assert laptop.run("setup", "--yes", "--undo").exit_code == 0
    assert (laptop.calls, laptop.files()) == (starting + removing, before)
    assert not probe.is_taken(laptop.url)


@pytest.mark.parametrize(("trouble", "words"), [("crashing", "journalctl"), ("no bus", "connect to bus")])
def test_no_agent_is_pointed_at_a_service_that_does_not_start(laptop, monkeypatch, trouble, words):
    monkeypatch.setattr(probe, "START_TIME", 0.2)
    laptop.install_manager("systemctl")
    laptop.write(CLAUDE, "{}")
    (laptop.bin / trouble).touch()
    before, result = laptop.files(), laptop.run("setup", "--yes")
    assert (result.exit_code, words in result.output, laptop.files()) == (1, True, before)

    laptop.point()
    assert "needed by Claude Code" in laptop.run("setup", "--yes").output


def test_a_port_that_is_taken_stops_it(laptop):
    laptop.install_manager("systemctl")
    with socket.create_server(("127.0.0.1", laptop.port)):
        result = laptop.run("setup", "--yes")
    assert (result.exit_code, "something else listens" in result.output, laptop.calls) == (1, True, [])


def test_the_service_stays_while_an_agent_cannot_be_put_back(laptop):
    laptop.install_manager("systemctl")
    unit = laptop.write(".config/systemd/user/unbroken.service", "")
    laptop.write(CLAUDE, "{}")
    laptop.point()
    laptop.write(CLAUDE, laptop.files()[CLAUDE] + b"}")
    assert (laptop.run("setup", "--yes", "--undo").exit_code, unit.exists()) == (1, True)


@pytest.fixture
def analyze():
    return program("systemd-analyze")


def test_systemd_accepts_the_unit(analyze, laptop, tmp_path):
    unit = tmp_path / "unbroken.service"
    unit.write_bytes(Systemd().contents({})[0])
    verified = subprocess.run([analyze, "verify", unit], capture_output=True, text=True)
    assert (verified.returncode, verified.stderr) == (0, "")
    assert "\nRestart=always\n" in unit.read_text()


def test_launchd_is_told_to_keep_it_alive(laptop):
    job = plistlib.loads(Launchd().contents({"NO_PROXY": "<a>&b"})[0])
    assert (job["KeepAlive"], job["EnvironmentVariables"]) == (True, {"NO_PROXY": "<a>&b"})
    assert str(laptop.config) in job["ProgramArguments"]
