"""Who sent a request, and what it can do by itself. The headers are those of the real programs."""

import pytest
from multidict import CIMultiDict

from tests.support.agents import CLAUDE_CODE
from unbroken import agents
from unbroken.agents import Request, Session
from unbroken.faults.provider import Act
from unbroken.journal import timeline
from unbroken.recovery.events import TEXT, THINKING, TOOL
from unbroken.recovery.failures import Cause, Failure, Verdict
from unbroken.recovery.policy import Seal
from unbroken.recovery.profile import AGENTS_WAIT, Profile
from unbroken.recovery.rungs import Rung

COPILOT = {"x-initiator": "user", "x-interaction-type": "conversation-user"}
GEMINI = "GeminiCLI-tui/0.72.0/gemini-2.5-pro (linux; x64; terminal)"
PI, QWEN = "pi/1.11.0 (linux; node/v24.16.0; x64)", "QwenCode/0.24.4 (linux; x64)"
CLAUDE = CLAUDE_CODE[0]["User-Agent"]


def headers_of(user_agent, more=()):
    return CIMultiDict({"User-Agent": user_agent, **dict(more)})


def profile(user_agent, *command, more=(), api="chat", model="", fields=(), home="/nowhere"):
    session = agents.read_session(command, {"HOME": str(home)}) if command else Session()
    return agents.profile_for(Request(headers_of(user_agent, more), api, dict(fields).get, model), session)


def refusal(status, verdict=Verdict.TRANSIENT, **facts):
    return Failure(Cause.STATUS, verdict, status, **facts)


@pytest.mark.parametrize(
    ("user_agent", "more", "anywhere", "in_its_own_run"),
    [
        (CLAUDE, {"x-app": "cli"}, "claude", "claude"),
        ("codex_exec/0.177.3 (Debian)", {}, "codex", "codex"),
        (GEMINI, {}, "gemini", "gemini"),
        ("opencode/1.19.5", {}, "opencode", "opencode"),
        (PI, {}, "pi", "pi"),
        ("aws-sdk-js/3.1.0 ua/2.1 pi/1.11.0", {}, "pi", "pi"),
        ("claude-cli/2.1.75", {"x-app": "cli"}, None, "pi"),
        (QWEN, {}, "qwen", "qwen"),
        ("claude-cli/0.24.4 (external, cli)", {"x-app": "cli"}, None, "qwen"),
        ("Anthropic/JS 0.94.0", COPILOT, "copilot", "copilot"),
        ("litellm/1.81.10", {}, None, "aider"),
        ("litellm/1.81.10", {"X-Title": "Aider"}, "aider", "aider"),
        ("mistral-client-python/2.6.0", {"x-affinity": "1"}, "vibe", "vibe"),
    ],
)
def test_each_agent_is_recognised(user_agent, more, anywhere, in_its_own_run):
    headers = headers_of(user_agent, more)
    assert agents.sender(headers) is agents.AGENTS.get(anywhere)
    assert agents.sender(headers, Session(agent=in_its_own_run)) is agents.AGENTS[in_its_own_run]
    assert profile(user_agent, in_its_own_run, more=more).wait == AGENTS_WAIT


@pytest.mark.parametrize(
    "user_agent", ["", "OpenAI/JS 5.20.1", "mistral-client-python/2.6.0", "fastapi/0.1", "my-api/1.0"]
)
def test_a_stranger_gets_the_defaults_even_in_an_agents_run(user_agent):
    assert profile(user_agent, "claude", "-p", "--fallback-model", "sonnet") == Profile()


def test_the_flags_of_one_agent_do_not_count_for_another():
    assert profile(QWEN, "claude", "-p", "--fallback-model", "sonnet") == profile(QWEN)


@pytest.mark.parametrize(
    ("command", "model", "status", "passes"),
    [
        ("claude", "claude-opus-5", 529, False),
        ("claude --fallback-model sonnet", "claude-opus-5", 529, True),
        ("claude --fallback-model=haiku,sonnet[1m]", "claude-haiku-5", 500, True),
        ("claude --fallback-model=haiku,sonnet[1m]", "claude-sonnet-5", 529, False),
        ("claude --fallback-model sonnet", "claude-opus-5", 429, False),
        ('claude --settings {"fallbackModel":["sonnet"]}', "claude-opus-5", 503, True),
        ("claude --fallback-model claude-opus-4", "claude-opus-4-8", 529, True),
        ("claude -- --fallback-model sonnet", "claude-opus-5", 529, False),
        ("qwen --fallback-model qwen-plus", "qwen-max", 429, True),
        ("qwen --fallback-model qwen-plus", "qwen-max", 500, False),
        ("qwen", "qwen-max", 429, False),
    ],
)
def test_an_error_passes_only_while_it_has_a_model_to_change_to(command, model, status, passes):
    user_agent = CLAUDE if command.startswith("claude") else QWEN
    assert (refusal(status) in profile(user_agent, *command.split(), model=model).own_remedies) is passes


def test_a_fallback_model_in_claude_codes_settings(tmp_path):
    (tmp_path / ".claude").mkdir()
    (tmp_path / ".claude/settings.json").write_text('{"fallbackModel": ["sonnet"]}')
    assert refusal(529) in profile(CLAUDE, "claude", model="claude-opus-5", home=tmp_path).own_remedies


def test_claude_code_leaves_fast_mode_and_heals_only_its_thinking():
    assert refusal(429) in profile(CLAUDE, fields={"speed": "fast"}).own_remedies
    assert refusal(429) not in profile(CLAUDE).own_remedies
    assert refusal(400, Verdict.FOREIGN_THINKING) in profile(CLAUDE).own_remedies
    assert refusal(400, Verdict.MISSING_RESULT) not in profile(CLAUDE).own_remedies


def test_a_program_that_borrows_claude_codes_headers_is_given_no_early_end():
    headers, body = CLAUDE_CODE
    assert Cause.EARLY_END in profile(CLAUDE, more=headers, fields=body).unstreamed_after
    assert not profile(CLAUDE, more=headers).unstreamed_after
    assert not profile("claude-cli/2.1.2 (external, cli)", fields=body).unstreamed_after


@pytest.mark.parametrize(
    ("failure", "passes"),
    [
        (refusal(429, names=("model_capacity_exhausted",)), True),
        (refusal(429, message="You have exhausted your capacity on this model."), True),
        (refusal(429, retry_after=301), True),
        (refusal(429, retry_after=30), False),
        (refusal(503), False),
    ],
)
def test_gemini_cli_offers_another_model_only_to_a_person(failure, passes):
    assert (failure in profile(GEMINI).own_remedies) is passes
    assert failure not in profile(GEMINI, "gemini", "-p", "Hello").own_remedies


@pytest.mark.parametrize(
    ("model", "passes"),
    [("gemini-3.5-flash-lite", True), ("gemini-2.5-flash-lite", False), ("gemini-3.8-flash", False)],
)
def test_gemini_cli_leaves_its_smallest_model_with_nobody_to_ask(model, passes):
    remedies = profile(GEMINI, "gemini", "-p", "Hello", model=model).own_remedies
    assert (refusal(429, names=("model_capacity_exhausted",)) in remedies) is passes
    assert refusal(429, retry_after=45) not in remedies


@pytest.mark.parametrize(
    ("command", "terminal", "model", "passes"),
    [
        ("gemini", True, "gemini-3.1-pro-preview", True),
        ("gemini -m auto", True, "gemini-3.1-pro-preview", True),
        ("gemini", True, "gemini-3-flash-preview", False),
        ("gemini", False, "gemini-3.1-pro-preview", False),
        ("gemini -m pro", True, "gemini-3.1-pro-preview", False),
        ("gemini -p Hello", True, "gemini-3.1-pro-preview", False),
    ],
)
def test_gemini_cli_leaves_an_overloaded_model_that_it_chose(monkeypatch, command, terminal, model, passes):
    monkeypatch.setattr("os.isatty", lambda _: terminal)
    assert (refusal(503) in profile(GEMINI, *command.split(), model=model).own_remedies) is passes


@pytest.mark.parametrize(
    ("command", "model"),
    [
        ("gemini", "gemini-3.1-pro-preview"),
        ("gemini -m flash-lite", "gemini-3.5-flash-lite"),
        ("gemini -m flash-lite -p Hello", "gemini-3.5-flash-lite"),
    ],
)
def test_gemini_cli_leaves_a_model_in_any_outage_whose_pause_it_would_take(monkeypatch, command, model):
    monkeypatch.setattr("os.isatty", lambda _: True)
    remedies = profile(GEMINI, *command.split(), model=model).own_remedies
    for status in (429, 500, 503):
        passes = [refusal(status, retry_after=pause) in remedies for pause in (None, 30, 45, 301)]
        assert passes == [True, True, False, True]


@pytest.mark.parametrize(
    ("name", "passes"),
    [
        ("user_model_rate_limited", True),
        ("user_weekly_rate_limited", True),
        ("integration_rate_limited", True),
        ("user_global_rate_limited", False),
        ("rate_limited", False),
    ],
)
def test_copilot_cli_offers_another_model_only_to_a_person(name, passes):
    limit = refusal(429, names=(name,), retry_after=300)
    assert (limit in profile("copilot/1.0.102", "copilot").own_remedies) is passes
    assert limit not in profile("copilot/1.0.102", "copilot", "-p", "Hello").own_remedies


ROUTING = {"generationConfig": {"responseJsonSchema": {"type": "OBJECT"}}}
QUESTION = [{"role": "system"}, {"role": "user"}]
MEMORIES = {"role": "system", "content": "You are now acting as the managed memory extraction subagent"}


@pytest.mark.parametrize(
    ("user_agent", "command", "fields", "passes"),
    [
        (GEMINI, "gemini", ROUTING, True),
        (GEMINI, "gemini -p Hello", {"request": ROUTING}, True),
        (GEMINI, "gemini", {"generationConfig": {"topK": 64}}, False),
        ("litellm/1.81.10", "aider", {"messages": QUESTION}, True),
        ("litellm/1.81.10", "aider", {"contents": QUESTION[1:]}, True),
        ("litellm/1.81.10", "aider", {"messages": QUESTION, "stream": True}, False),
        ("litellm/1.81.10", "aider --no-stream", {"messages": [*QUESTION, {}, {}]}, False),
        (QWEN, "qwen -p Hello", {"messages": [MEMORIES, *QUESTION[1:]]}, True),
        (QWEN, "qwen -p Hello", {"system": [{"text": MEMORIES["content"]}], "messages": QUESTION[1:]}, True),
        (QWEN, "qwen -p Hello", {"messages": [*QUESTION, MEMORIES]}, False),
        (QWEN, "qwen", {"messages": [MEMORIES, *QUESTION[1:]]}, False),
    ],
)
def test_a_side_call_that_the_agent_can_do_without_waits_for_no_outage(user_agent, command, fields, passes):
    remedies = profile(user_agent, *command.split(), fields=fields).own_remedies
    assert [refusal(status) in remedies for status in (429, 503, 529)] == [passes] * 3
    assert (Failure(Cause.CONNECT) in remedies) == passes
    assert Failure(Cause.RESET) not in remedies


@pytest.mark.parametrize(
    ("user_agent", "command", "held"),
    [
        (CLAUDE, "claude -p Hello", True),
        (CLAUDE, "/opt/bin/claude.exe --print --output-format stream-json", True),
        (CLAUDE, "claude -p --include-partial-messages", False),
        (CLAUDE, "claude -- -p", False),
        (GEMINI, "gemini -p Hello -o json", True),
        (GEMINI, "gemini -p Hello --output-format=stream-json", False),
        ("opencode/1.19.5", "opencode run Hello", True),
        ("opencode/1.19.5", "opencode --prompt run", False),
        (PI, "pi -p Hello", True),
        (PI, "pi -p Hello --mode json", False),
        (QWEN, "qwen -p Hello", True),
    ],
)
def test_text_is_held_where_nobody_watches(user_agent, command, held):
    assert (profile(user_agent, *command.split()).rung is Rung.HELD) is held


def test_cut_thinking_takes_the_form_that_each_can_forget():
    assert profile(PI, api="responses").seal is Seal.OPEN
    assert profile(PI, api="anthropic").rung.hold == THINKING | TOOL
    assert profile(PI, "pi", "-p", api="anthropic").rung.hold == THINKING | TEXT | TOOL
    assert profile("Anthropic/JS 0.94.0", more=COPILOT, api="anthropic").rung is Rung.WHOLE_THINKING


async def test_the_record_names_the_product(start):
    rig = await start(Act())
    await rig.ask("chat", headers={"User-Agent": QWEN})
    await rig.ask("chat")
    assert [record.agent for record in rig.records] == ["Qwen Code", "Python"]


@pytest.mark.parametrize("rung", Rung)
def test_show_explains_every_rung(rung):
    assert rung in timeline._RUNGS


@pytest.mark.parametrize(
    ("api", "tools", "rung"),
    [("anthropic", [{}], Rung.WHOLE_THINKING), ("anthropic", [], None), ("chat", [{}], None)],
)
def test_pydantic_ai_gets_no_fragment_that_would_void_claudes_signatures(api, tools, rung):
    request = Request({"User-Agent": "pydantic-ai/2.82.0"}, api, {"tools": tools}.get)
    assert agents.profile_for(request).rung is rung
