"""What pi, Qwen Code and opencode would have done by themselves, as runs of the real ones showed."""

import json

import pytest

from tests.agents.test_own_timers import NAMES, QWEN, profile
from tests.recovery.test_errors import error
from tests.support.rig import ANSWER
from tests.support.simulation import RESET, World, says
from unbroken.agents import Request, profile_for, read_session

CHUNKS = {"provider": {"own": {"options": {"baseURL": "https://api.openai.com/v1", "chunkTimeout": 20000}}}}


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


@pytest.mark.parametrize("api", ["chat", "anthropic"])
@pytest.mark.parametrize("command", ["pi", "qwen"])
def test_a_refusal_after_a_cut_reaches_it_as_the_cut_which_it_repeats(command, api):
    agent = profile_for(Request({"User-Agent": NAMES[command]}, api))
    played = World(hold="tools").play(says("chat", ANSWER, "thinking", RESET), error(401), agent=agent)
    assert (played.result.aborted, played.result.heard.error) == (True, None)


@pytest.mark.parametrize(
    ("command", "name", "settings"),
    [
        ("opencode", "opencode.json", CHUNKS),
        ("pi", ".pi/settings.json", {"httpIdleTimeoutMs": 20000}),
        ("qwen", ".qwen/settings.json", {"model": QWEN}),
    ],
)
def test_a_projects_timer_for_stalls_counts(tmp_path, project, command, name, settings):
    assert profile(tmp_path, command, {project / name: json.dumps(settings)}).stall_limit == 20


@pytest.mark.parametrize(
    ("api", "timer", "limit"),
    [
        ("anthropic", "", 240),
        ("anthropic", "20000", 20),
        ("anthropic", "0", 900),
        ("chat", "20000", 900),
        ("chat", "5000", 5),
    ],
)
def test_qwen_is_not_left_with_pings_alone_until_its_timer_fires(tmp_path, project, api, timer, limit):
    session = read_session(["qwen"], {"HOME": str(tmp_path), "QWEN_STREAM_IDLE_TIMEOUT_MS": timer})
    assert profile_for(Request({"User-Agent": NAMES["qwen"]}, api), session).keepalive_limit == limit


def test_qwen_gets_no_fragment_to_save_under_another_thoughts_signature():
    rung = profile_for(Request({"User-Agent": NAMES["qwen"]}, "anthropic")).rung
    assert rung is not None
    assert rung.value == "whole_thinking"


@pytest.mark.parametrize(
    ("value", "shell", "left_alone"),
    [("http://own:3128", "", True), ("http://own:3128", "http://other:3128", False), ("", "", False)],
)
def test_qwen_keeps_a_proxy_that_only_its_project_names(tmp_path, project, value, shell, left_alone):
    (project / ".env").write_text(f"HTTPS_PROXY={value}\n")
    session = read_session(["qwen"], {"HOME": str(tmp_path), "HTTPS_PROXY": shell})
    assert (bool(session.out_of_reach), session.network) == (left_alone, {})
