"""Claude Code's own timers and retries, as measured with 2.1.358."""

import json

import pytest

from unbroken import agents
from unbroken.agents import Request, profile_for

BYTES, EVENTS = "CLAUDE_BYTE_STREAM_IDLE_TIMEOUT_MS", "CLAUDE_STREAM_IDLE_TIMEOUT_MS"
OWN, GATEWAY = "api.anthropic.com", "gateway.example.com"


def profile(home, host=OWN, environ=()):
    session = agents.read_session(["claude"], {"HOME": str(home), **dict(environ)})
    request = Request({"User-Agent": "claude-cli/2.1.358 (external, cli)"}, model="asked", host=host)
    return profile_for(request, session)


@pytest.mark.parametrize(
    ("host", "environ", "limit"),
    [
        (OWN, {}, 180),
        (GATEWAY, {}, 300),
        (OWN, {BYTES: "0"}, 180),
        (OWN, {BYTES: "1000"}, 10),
        (GATEWAY, {BYTES: "35000"}, 35),
        (OWN, {BYTES: "600000"}, 300),
        (OWN, {EVENTS: "15000"}, 300),
        (OWN, {EVENTS: "325000"}, 325),
    ],
)
def test_a_stall_ends_when_the_sooner_of_its_timers_would(tmp_path, host, environ, limit):
    assert profile(tmp_path, host, environ).stall_limit == limit


def test_a_projects_timer_wins_over_the_shells(tmp_path, monkeypatch):
    (tmp_path / "work/.claude").mkdir(parents=True)
    (tmp_path / "work/.claude/settings.json").write_text(json.dumps({"env": {BYTES: "35000"}}))
    monkeypatch.chdir(tmp_path / "work")
    assert profile(tmp_path, environ={BYTES: "90000"}).stall_limit == 35


def test_a_refusal_after_a_cut_is_left_for_its_own_repeat(tmp_path):
    """At an error event it would ask with no stream, or stop if the user has turned that off."""
    assert profile(tmp_path).repeats_after_reset
