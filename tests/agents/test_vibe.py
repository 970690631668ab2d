import pytest

from tests.recovery.test_errors import error
from tests.support.rig import ANSWER, again
from tests.support.simulation import RESET, World, says
from unbroken.agents import Request, profile_for, read_session
from unbroken.recovery.policy import Seal
from unbroken.recovery.profile import AGENTS_WAIT

HEADERS = {"User-Agent": "python-httpx/0.28.1", "x-affinity": "1"}
COMPACT = {"role": "user", "content": "Text only.\n\nYou are performing a CONTEXT CHECKPOINT COMPACTION."}
HELLO = {"role": "user", "content": "Hello"}
TOOLS = [{"name": "bash"}]


def wait_for(**body):
    return profile_for(Request(HEADERS, field=body.get)).wait


def test_cut_thinking_stays_open_on_messages_so_that_its_session_resumes_without_the_proxy():
    assert profile_for(Request(HEADERS, "anthropic")).seal is Seal.OPEN


@pytest.mark.parametrize("key", ["messages", "input"])
def test_a_failing_compaction_gives_way_to_its_lighter_form_as_soon_as_it_would_directly(key):
    assert wait_for(tools=TOOLS, **{key: [HELLO, COMPACT]}) < 300


def test_the_lighter_form_and_other_turns_get_the_whole_wait():
    assert wait_for(messages=[COMPACT]) == AGENTS_WAIT
    assert wait_for(tools=TOOLS, messages=[COMPACT, HELLO]) == AGENTS_WAIT


def test_a_refusal_after_a_cut_reaches_it_as_the_cut_which_it_repeats():
    scripts = says("chat", ANSWER, "thinking", RESET), error(429, code="insufficient_quota")
    result = World().play(*scripts, agent=profile_for(Request(HEADERS))).result
    assert (result.aborted, result.heard.error) == (True, None)


@pytest.mark.parametrize(("model", "expects_none"), [("own", True), ("other", False)])
def test_its_settings_say_which_streams_simply_end_and_when_they_have_stalled(tmp_path, model, expects_none):
    config = """
    api_stream_idle_timeout = 20.0
    providers = [{name = "home", emits_finish_reason = false}, {name = "work"}]
    models = [{name = "own", provider = "home"}, {name = "other", provider = "work"}]
    """
    (tmp_path / "config.toml").write_text(config)
    profile = profile_for(Request(HEADERS, model=model), read_session(["vibe"], {"VIBE_HOME": str(tmp_path)}))
    assert (profile.expects_no_ending, profile.stall_limit) == (expects_none, 20)


@pytest.mark.parametrize(("then", "requests"), [({}, 1), ({"then": RESET}, 2)], ids=["end", "reset"])
def test_only_a_clean_end_of_such_a_stream_is_whole(then, requests):
    scripts = says("chat", ANSWER, "after_text", **then), says("chat", again(ANSWER), "after_text")
    played = World(hold="all").play(*scripts, simply_ends=True)
    assert (played.result.heard.text, played.result.aborted) == (ANSWER.text, False)
    assert len(played.requests) == requests
