"""`continue: prompt` over sockets, and through the vendors' own SDKs."""

import asyncio
import json

import anthropic
import boto3
import openai
import pytest
from google import genai
from msgspec.structs import replace

from tests.support.rig import ANSWER, CALL, TEXT_THEN_CALL
from unbroken.faults.provider import Act, Fault
from unbroken.faults.scripts import APIS, Reply

PROMPT = [{"continue": "prompt"}]
HELLO = {"role": "user", "content": "Hello"}
CUT = Act(ANSWER, Fault("reset", "text"))
AGAIN = replace(ANSWER, thinking="Unasked for.", id="2")
AGAIN_WITH_CALL = replace(AGAIN, tool=CALL.tool)
every_api = pytest.mark.parametrize("api", APIS)


def ask(rig, api, **fields):
    return rig.ask(api, **({"store": False} if api in ("responses", "interactions") else {}) | fields)


@every_api
async def test_the_rest_is_asked_for_as_the_user_and_joined(start, api):
    rig = await start(CUT, Act(AGAIN_WITH_CALL), upstreams=PROMPT)
    result = await ask(rig, api, system="Be brief.")
    assert result.says(AGAIN_WITH_CALL)
    assert result.heard.thinking == ANSWER.thinking
    assert len(result.heard.ids) <= 1
    assert b"Unasked" not in result.body

    first, second = (received.json.get("request", received.json) for received in rig.provider.received)
    [key] = {"messages", "input", "contents"} & first.keys()
    *history, said, prompt = second[key]
    assert second | {key: history} == first | ({"max_tokens": 995} if "max_tokens" in first else {})
    speakers = [turn.get("role") or turn["type"] for turn in (said, prompt)]
    assert speakers in (["assistant", "user"], ["model", "user"], ["model_output", "user_input"])
    assert '"The answer is"' in json.dumps(said)
    assert "\\n\\nThe answer is\\n" in json.dumps(prompt)


@every_api
async def test_a_continuation_can_be_continued(start, api):
    text = "The answer is forty-two" + "".join(f", or else {number}" for number in range(43, 70))
    longer = Reply(text=text, id="2")
    stop = [i for i, piece in enumerate(APIS[api].pieces(longer)) if piece.part == "text"][61]
    rig = await start(CUT, Act(longer, Fault("fin", stop)), Act(replace(longer, id="3")), upstreams=PROMPT)
    assert (await ask(rig, api)).says(longer)
    assert b'or else 61,"' in rig.provider.received[2].body


@every_api
async def test_without_the_echo_the_client_gets_the_cut_and_the_record_says_why(start, api):
    rig = await start(CUT, Act(Reply(text="Sorry! It is forty-two.")), upstreams=PROMPT)
    result = await ask(rig, api)
    assert (result.loud, result.heard.text, rig.requests) == (True, "The answer is", [2])
    assert "cause: reset; phase: text" in result.heard.error
    record = await rig.record()
    assert (record.outcome, record.attempts[1].code) == ("failed", "ContinuationWithoutEcho")


@every_api
async def test_it_is_not_tried_after_a_finished_lead_in(start, api):
    rig = await start(Act(TEXT_THEN_CALL, Fault("reset", "after_tool")), upstreams=PROMPT, hold=["tools"])
    assert ((await ask(rig, api)).loud, rig.requests) == (True, [1])


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        ("chat", {"response_format": {"type": "json_object"}}),
        ("anthropic", {"tool_choice": {"type": "any"}}),
        ("responses", {"store": True}),
        ("responses", {"store": None}),
        ("responses", {"text": {"format": {"type": "json_schema"}}}),
        ("responses", {"tool_choice": "required"}),
        ("gemini", {"generationConfig": {"responseMimeType": "application/json"}}),
        ("gemini", {"generation_config": {"response_schema": {"type": "STRING"}}}),
        ("gemini", {"tool_config": {"function_calling_config": {"mode": "any"}}}),
        ("gemini", {"contents": [{"role": "model", "parts": [{"text": "Well"}]}]}),
        ("interactions", {"store": None}),
        ("interactions", {"response_format": {"type": "text", "mime_type": "application/json"}}),
        ("interactions", {"generation_config": {"tool_choice": "any"}}),
        ("ollama", {"format": "json"}),
        ("bedrock-converse", {"toolConfig": {"toolChoice": {"any": {}}}}),
        ("bedrock-converse", {"outputConfig": {"textFormat": {"type": "json_schema"}}}),
    ],
)
async def test_it_is_not_tried_where_the_result_would_be_invalid(start, api, fields):
    rig = await start(CUT, Act(AGAIN), upstreams=PROMPT, hold=["tools"])
    assert ((await ask(rig, api, **fields)).loud, rig.requests) == (True, [1])


@pytest.mark.parametrize(
    ("api", "limit", "asked", "left"),
    [
        ("responses", lambda n: {"max_output_tokens": n}, 100, 95),
        ("responses", lambda n: {"max_output_tokens": n}, 18, 16),
        ("gemini", lambda n: {"generationConfig": {"maxOutputTokens": n}}, 100, 95),
        ("gemini", lambda n: {"generation_config": {"max_output_tokens": n}}, 100, 95),
        ("interactions", lambda n: {"generation_config": {"max_output_tokens": n}}, 100, 95),
        ("ollama", lambda n: {"options": {"num_predict": n}}, 100, 95),
        ("ollama", lambda n: {"options": {"num_predict": n}}, -1, -1),
        ("bedrock-converse", lambda n: {"inferenceConfig": {"maxTokens": n}}, 100, 95),
        ("anthropic", lambda n: {"max_tokens": n, "thinking": {"budget_tokens": 1024}}, 1026, 1025),
    ],
)
async def test_the_token_limit_shrinks_but_stays_valid(start, api, limit, asked, left):
    rig = await start(CUT, Act(AGAIN), upstreams=PROMPT)
    assert (await ask(rig, api, **limit(asked))).says(ANSWER)
    assert limit(left).items() <= rig.provider.received[1].json.items()


async def test_an_upstream_that_only_prefills_is_passed_over_in_an_api_with_no_prefill(start):
    rig = await start(CUT, fallbacks=[[Act(AGAIN)]], upstreams=[{"continue": "prefill"}, *PROMPT])
    assert ((await rig.ask("gemini")).says(ANSWER), rig.requests) == (True, [1, 1])


async def test_anthropics_helper_builds_one_text_after_the_first_thinking(start):
    rig = await start(CUT, Act(AGAIN_WITH_CALL), upstreams=PROMPT)
    async with (
        anthropic.AsyncAnthropic(base_url=rig.url, api_key="fake", max_retries=0) as client,
        client.messages.stream(model="m", max_tokens=99, messages=[HELLO]) as stream,
    ):
        thinking, text, call = (await stream.get_final_message()).content
    assert (thinking.signature, text.text, call.input) == (ANSWER.signature, ANSWER.text, CALL.tool.arguments)


async def test_openais_chat_helper_builds_one_message(start):
    rig = await start(CUT, Act(AGAIN_WITH_CALL), upstreams=PROMPT)
    async with (
        openai.AsyncOpenAI(base_url=f"{rig.url}/v1", api_key="fake", max_retries=0) as client,
        client.chat.completions.stream(model="m", messages=[HELLO]) as stream,
    ):
        message = (await stream.get_final_completion()).choices[0].message
    assert (message.role, message.content) == ("assistant", ANSWER.text)
    assert json.loads(message.tool_calls[0].function.arguments) == CALL.tool.arguments


@pytest.mark.parametrize("sealed_first", [False, True])
async def test_openais_responses_helper_gets_the_whole_text_in_every_closing_event(start, sealed_first):
    earlier = [Act(replace(ANSWER, id="0"), Fault("reset", "thinking"))] * sealed_first
    rig = await start(*earlier, CUT, Act(AGAIN_WITH_CALL), upstreams=PROMPT)
    async with openai.AsyncOpenAI(base_url=f"{rig.url}/v1", api_key="fake", max_retries=0) as client:
        async with client.responses.stream(model="m", input="Hello", store=False) as stream:
            events = [event async for event in stream]
            response = await stream.get_final_response()
        items = [event.item for event in events if event.type == "response.output_item.done"]
        await client.responses.create(model="m", input=[HELLO, *(i.to_dict() for i in items)], store=False)

    last = {event.type.removeprefix("response."): event for event in events}
    assert last["output_text.delta"].snapshot == ANSWER.text
    assert last["output_text.done"].text == last["content_part.done"].part.text == ANSWER.text
    assert items[-2].content[0].text == response.output_text == ANSWER.text
    assert last["output_text.delta"].item_id == "msg_1"
    assert [item.id for item in response.output] == ["rs_1", "msg_1", items[-1].id]
    assert json.loads(last["function_call_arguments.delta"].snapshot) == CALL.tool.arguments

    *_, continuation, next_turn = (received.json["input"] for received in rig.provider.received)
    assert continuation[0]["content"][0]["text"] == "Hello"
    # The call's reasoning was dropped, and OpenAI refuses its id without that.
    assert [item.get("id") for item in next_turn[1:]] == ["rs_1", "msg_1", None]
    assert next_turn[-1]["call_id"] == "call_2"


async def test_geminis_chat_keeps_the_turn_and_the_calls_signature(start):
    rig = await start(CUT, Act(AGAIN_WITH_CALL), upstreams=PROMPT)
    async with genai.Client(api_key="fake", http_options={"base_url": rig.url}).aio as client:
        chat = client.chats.create(model="m")
        chunks = [chunk async for chunk in await chat.send_message_stream("Hello")]
        await chat.send_message("Go on")
    turn = [part for content in rig.provider.received[2].json["contents"][1:-1] for part in content["parts"]]
    assert {chunk.response_id for chunk in chunks} == {"gem_1"}
    assert "".join(part.get("text", "") for part in turn if not part.get("thought")) == ANSWER.text
    assert [part["thoughtSignature"] for part in turn if "functionCall" in part] == [AGAIN.signature]


async def test_boto3_gets_one_text_block_and_then_the_call(start):
    rig = await start(CUT, Act(AGAIN_WITH_CALL), upstreams=PROMPT)

    def converse():
        session = boto3.Session(
            aws_access_key_id="fake", aws_secret_access_key="fake", region_name="us-east-1"
        )
        client = session.client("bedrock-runtime", endpoint_url=rig.url)
        return list(client.converse_stream(modelId="m", **APIS["bedrock-converse"].request)["stream"])

    events = await asyncio.to_thread(converse)
    deltas = [event["contentBlockDelta"] for event in events if "contentBlockDelta" in event]
    assert "".join(d["delta"]["text"] for d in deltas if d["contentBlockIndex"] == 1) == ANSWER.text
    assert [e["contentBlockStop"]["contentBlockIndex"] for e in events if "contentBlockStop" in e] == [
        0,
        1,
        2,
    ]
    assert sum("messageStart" in event for event in events) == 1
