import pytest
from msgspec.structs import replace

from tests.support.rig import ANSWER, CALL, TEXT_THEN_CALL
from unbroken.dialects.chat import PREFIX_PATHS
from unbroken.faults.provider import Act, Fault
from unbroken.faults.scripts import Reply

both = pytest.mark.parametrize("api", ["anthropic", "chat"])
PREFILL = [{"continue": "prefill"}]
CUT = Act(ANSWER, Fault("reset", "text"))
REST = Reply(text=" forty-two, of course.", id="2")


@both
async def test_only_the_remainder_is_generated_into_the_same_block(start, api):
    rig = await start(CUT, Act(replace(REST, thinking="Unasked for.")), upstreams=PREFILL)
    result = await rig.ask(api, max_tokens=100, thinking={"type": "adaptive"})
    assert (result.says(ANSWER), result.heard.thinking, len(result.heard.ids)) == (True, ANSWER.thinking, 1)
    assert result.body.count(b'"type":"text"') == (api == "anthropic")
    asked = rig.provider.received[1].json
    assert (asked["messages"][-1], asked["max_tokens"]) == (
        {"role": "assistant", "content": "The answer is"},
        91,
    )
    assert ("thinking" in asked) == (api == "chat")


@both
async def test_a_continuation_can_be_continued_and_white_space_is_not_doubled(start, api):
    cuts = [Act(Reply(text=text), Fault("fin", "after_text")) for text in ("One,\n\n", "\n\ntwo, ")]
    rig = await start(*cuts, Act(Reply(text=" three.")), upstreams=PREFILL)
    assert (await rig.ask(api)).says(Reply(text="One,\n\ntwo, three."))
    assert [r.json["messages"][-1]["content"] for r in rig.provider.received[1:]] == ["One,", "One,\n\ntwo,"]


@both
async def test_a_held_tool_call_after_text_is_recovered(start, api):
    rig = await start(
        Act(TEXT_THEN_CALL, Fault("close", "tool")), Act(Reply(tool=CALL.tool, id="2")), upstreams=PREFILL
    )
    assert (await rig.ask(api)).says(TEXT_THEN_CALL)


@both
async def test_it_goes_only_to_an_upstream_that_declares_it(start, api):
    rig = await start(CUT, fallbacks=[[Act(ANSWER)], [Act(REST)]], upstreams=[{}, {}, *PREFILL])
    assert ((await rig.ask(api)).says(ANSWER), rig.requests) == (True, [1, 0, 1])


@both
async def test_a_rejected_continuation_gives_the_original_cut(start, api):
    rig = await start(CUT, Act(status=400, body=b'{"error":{"message":"no prefill"}}'), upstreams=PREFILL)
    result = await rig.ask(api)
    assert (result.loud, rig.requests) == (True, [2])
    assert ("cause: reset; phase: text" in result.heard.error, "no prefill" in result.heard.error) == (
        True,
        False,
    )


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        ("chat", {"response_format": {"type": "json_schema"}}),
        ("chat", {"grammar": "root ::= x"}),
        ("chat", {"tool_choice": "required"}),
        ("chat", {"n": 2}),
        ("chat", {"messages": [{"role": "assistant", "content": "Well"}]}),
        ("anthropic", {"output_config": {"format": {"type": "json_schema"}}}),
        ("anthropic", {"mcp_servers": [{}]}),
        ("responses", {}),
        ("gemini", {}),
    ],
)
async def test_it_is_refused_where_the_result_would_be_invalid(start, api, fields):
    rig = await start(CUT, Act(REST), upstreams=PREFILL)
    assert ((await rig.ask(api, **fields)).loud, rig.requests) == (True, [1])


@both
async def test_it_is_refused_after_a_delivered_tool_call(start, api):
    rig = await start(Act(TEXT_THEN_CALL, Fault("reset", "after_tool")), upstreams=PREFILL, hold=[])
    assert ((await rig.ask(api)).loud, rig.requests) == (True, [1])


@pytest.mark.parametrize(
    ("host", "reply", "path"),
    [
        ("api.mistral.ai", Reply(text=ANSWER.text), "/v1/chat/completions"),
        ("api.deepseek.com", REST, "/beta/chat/completions"),
    ],
)
async def test_providers_with_a_prefix_flag(start, monkeypatch, host, reply, path):
    monkeypatch.setitem(PREFIX_PATHS, "127.0.0.1", PREFIX_PATHS[host])
    rig = await start(CUT, Act(reply), upstreams=PREFILL)
    assert (await rig.ask()).says(ANSWER)
    asked = rig.provider.received[1]
    assert (asked.target, asked.json["messages"][-1]["prefix"], "continue_final_message" in asked.json) == (
        path,
        True,
        False,
    )


async def test_a_messages_continuation_to_deepseek_stays_in_its_api(start, monkeypatch):
    monkeypatch.setitem(PREFIX_PATHS, "127.0.0.1", PREFIX_PATHS["api.deepseek.com"])
    rig = await start(CUT, Act(REST), upstreams=PREFILL)
    result = await rig.ask("anthropic")
    assert [received.target for received in rig.provider.received] == ["/v1/messages"] * 2
    assert result.says(ANSWER)


@both
async def test_an_upstream_that_starts_over_gives_the_text_once(start, api):
    rig = await start(CUT, Act(replace(ANSWER, id="2")), upstreams=PREFILL)
    assert (await rig.ask(api)).says(ANSWER)
