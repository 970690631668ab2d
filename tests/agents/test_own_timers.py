"""Keep-alives disarm an agent's timer for stalls, so the second attempt must start when that would have."""

import json
import math
from itertools import pairwise

import pytest
from msgspec.structs import replace

from tests.support.rig import ANSWER, CALL, again
from tests.support.simulation import RESET, Pause, World, says
from unbroken import agents
from unbroken.agents import Request, profile_for
from unbroken.recovery.rungs import Rung

NAMES = {
    "claude": "claude-cli/2.1.358 (external, cli)",
    "codex": "codex_exec/0.177.3",
    "opencode": "opencode/1.0.0",
    "pi": "pi (linux 6.1; x64)",
    "qwen": "QwenCode/0.9.0",
    "aider": "litellm/1.80.0",
}
CALL_ALONE = replace(CALL, thinking="")
CODEX = 'model_provider = "{}"\n[model_providers.own]\nstream_idle_timeout_ms = 20000'
OPENCODE = ".config/opencode/opencode.json"
QWEN = {"generationConfig": {"streamIdleTimeoutMs": 20000}}


def profile(home, command, files=None, **environ):
    for name, content in (files or {}).items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(content if isinstance(content, str) else json.dumps(content))
    session = agents.read_session(command.split(), {"HOME": str(home), **environ})
    request = Request({"User-Agent": NAMES[session.agent]}, model="asked", host="api.openai.com")
    return profile_for(request, session)


@pytest.mark.parametrize(
    ("command", "files", "environ", "limit"),
    [
        ("aider", {}, {}, math.inf),
        ("aider --timeout 20", {}, {"AIDER_TIMEOUT": "90"}, 20),
        ("aider", {".aider.conf.yml": "timeout: 20.5  # seconds"}, {}, 20.5),
        ("claude", {}, {"CLAUDE_BYTE_STREAM_IDLE_TIMEOUT_MS": "20000"}, 20),
        ("codex", {".codex/config.toml": CODEX.format("own")}, {}, 20),
        ("codex", {".codex/config.toml": CODEX.format("openai")}, {}, 300),
        ("opencode", {OPENCODE: {"provider": {"openai": {"options": {"chunkTimeout": 20000}}}}}, {}, 20),
        ("opencode", {OPENCODE: {"provider": {"google": {"options": {"chunkTimeout": 20000}}}}}, {}, 300),
        (
            "opencode",
            {OPENCODE: {"provider": {"openai": {"options": {"chunkTimeout": False}}}}},
            {},
            math.inf,
        ),
        ("pi", {".pi/agent/settings.json": {"httpIdleTimeoutMs": 20000}}, {}, 20),
        ("pi", {".pi/agent/settings.json": {"httpIdleTimeoutMs": "disabled"}}, {}, math.inf),
        ("qwen", {}, {"QWEN_STREAM_IDLE_TIMEOUT_MS": "0"}, math.inf),
        ("qwen", {".qwen/settings.json": {"model": QWEN}}, {"QWEN_STREAM_IDLE_TIMEOUT_MS": "0"}, 20),
        ("qwen", {".qwen/settings.json": {"modelProviders": {"openai": [QWEN | {"id": "asked"}]}}}, {}, 20),
        ("qwen", {".qwen/settings.json": {"modelProviders": {"openai": [QWEN | {"id": "other"}]}}}, {}, 240),
    ],
)
def test_the_users_setting_counts_where_the_agent_would_apply_it(tmp_path, command, files, environ, limit):
    assert profile(tmp_path, command, files, **environ).stall_limit == limit


@pytest.mark.parametrize(
    ("command", "seconds"), [("aider --timeout 20", 20), ("qwen", 240), ("pi", 300), ("aider", 360)]
)
def test_a_silent_stream_is_asked_for_again_no_later_than_directly(tmp_path, command, seconds):
    silent = [*says("chat", ANSWER)[:2], Pause(10_000)]
    played = World().play(silent, says("chat", again(ANSWER)), agent=profile(tmp_path, command))
    assert played.result.says(ANSWER)
    assert played.record.attempts[1].start == pytest.approx(seconds, abs=1)


def test_a_held_answer_keeps_alive_a_timer_that_counts_only_events(tmp_path):
    slow = [Pause(5) if isinstance(step, Pause) else step for step in says("responses", CALL_ALONE)]
    played = World().play(slow, api="responses", agent=profile(tmp_path, "codex"), rung=Rung.HELD)
    events_at = [seconds for seconds, data in played.writes if b"data:" in data]
    assert (played.result.says(CALL_ALONE), played.seconds > 40) == (True, True)
    assert max(later - earlier for earlier, later in pairwise([0, *events_at])) < 16


def test_a_response_that_is_cut_before_any_output_leaves_the_client_no_id_of_its_own():
    first = [*says("responses", ANSWER)[:3], Pause(18), RESET]
    played = World().play(first, says("responses", again(ANSWER)), api="responses")
    assert played.result.heard.events[0]["response"]["id"].endswith(again(ANSWER).id)


def test_an_agent_hears_of_a_response_that_has_no_output_yet(tmp_path):
    slow = says("responses", CALL_ALONE)
    played = World().play(
        [*slow[:3], Pause(24), *slow[3:]], api="responses", agent=profile(tmp_path, "codex")
    )
    assert next(seconds for seconds, data in played.writes if b"data:" in data) < 16
