"""The spellings and corner cases of each API, as small streams of our own."""

import json

import pytest

from tests.support.core import attempt, new_stream
from tests.support.hearing import SEALED_TEXT, events_of
from tests.support.rig import ANSWER, stream_of
from unbroken.dialects import DIALECTS, find_endpoint, model_in_path
from unbroken.dialects.jsontext import Document
from unbroken.dialects.wires.eventstream import InvokeWire
from unbroken.recovery.policy import HOLD_ALL
from unbroken.recovery.rule import Exposure

DONE = b"data: [DONE]\n\n"


def sse(*payloads):
    return b"".join(b"data: %b\n\n" % json.dumps(payload).encode() for payload in payloads)


def chunk(delta, finish=None, index=0, id="first"):  # noqa: A002
    return sse({"id": id, "choices": [{"index": index, "delta": delta, "finish_reason": finish}]})


def call(arguments):
    return chunk({"tool_calls": [{"index": 0, "id": "c", "function": {"name": "f", "arguments": arguments}}]})


def candidate(*parts, **fields):
    return sse({"candidates": [{"content": {"parts": list(parts)}, **fields}]})


def ended(api, data, **facts):
    stream = new_stream(api, **facts)
    attempt(stream, data)
    return "complete" if stream.failure is None else stream.exposure


SPELLINGS = {
    "reasoning_content": lambda text: text,
    "reasoning": lambda text: text,
    "reasoning_details": lambda text: [{"type": "reasoning.text", "text": text, "index": 0}],
    "content": lambda text: [{"type": "thinking", "thinking": [{"type": "text", "text": text}]}],
}


@pytest.mark.parametrize(("field", "spell"), SPELLINGS.items())
def test_chat_seals_each_spelling_of_reasoning_in_its_own_field_and_removes_it_again(field, spell):
    stream = new_stream("chat")
    out = attempt(stream, chunk({"role": "assistant", field: spell("cut")}))
    assert stream.exposure is Exposure.THINKING
    out += attempt(stream, chunk({"role": "assistant", field: spell("fresh")}, "stop", id="second"))
    events = events_of("chat", out)
    _, seal, retry = deltas = [event["choices"][0]["delta"] for event in events]
    assert seal == {field: spell(SEALED_TEXT)}
    assert "role" not in retry
    assert {event["id"] for event in events} == {"first"}
    if field == "reasoning_details":
        assert retry[field][0]["index"] == 1

    returned = {"role": "assistant", field: deltas[0][field] + deltas[1][field] + deltas[2][field]}
    request = Document.parse(json.dumps({"messages": [returned]}).encode())
    DIALECTS["chat"].scrub(request, "")
    assert request.get("messages") == [{"role": "assistant", field: spell("fresh")}]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (chunk({"content": "<think>hm"}), Exposure.THINKING),
        (chunk({"content": "a"}, "length"), "complete"),
        (chunk({"content": "a"}) + DONE, "complete"),
        (chunk({"reasoning": "a"}) + DONE, Exposure.THINKING),
        (chunk({"role": "assistant"}) + DONE, Exposure.NOTHING),
        (call('{"a": 1}') + DONE, "complete"),
        (call('{"a": ') + DONE, Exposure.NOTHING),
        (call("") + DONE, Exposure.NOTHING),
        (chunk({"reasoning": "a"}) + chunk({}, "error") + DONE, Exposure.THINKING),
        (chunk({}, "insufficient_system_resource") + DONE, Exposure.NOTHING),
        (chunk({"reasoning": "a"}) + chunk({}, "abort") + DONE, Exposure.THINKING),
        (
            chunk({"content": "a"}) + sse({"object": "error", "code": 500, "message": "x"}) + DONE,
            Exposure.COMMITTED,
        ),
        (sse({"choices": [{"finish_reason": "stop"}], "usage": {"prompt_tokens": "many"}}), "complete"),
        (chunk({"executed_tools": [{}]}), Exposure.PROVIDER_TOOL),
        (sse({"something": "new"}), Exposure.COMMITTED),
        (b'error: {"code":503,"message":"busy"}\n\n', Exposure.NOTHING),
        (b"<html>\n<h1>Bad gateway</h1>\n\n", Exposure.NOTHING),
        (
            sse({"choices": [{"delta": {"content": "\ud83d"}, "p": float("-inf"), "finish_reason": "stop"}]}),
            "complete",
        ),
        (b"\xef\xbb\xbfid: 1\nretry: 5\n" + chunk({"content": "a"}, "stop"), "complete"),
    ],
)
def test_chat_endings(data, expected):
    assert ended("chat", data) == expected


def test_with_several_choices_any_commits_and_all_must_finish():
    thinking = chunk({"reasoning": "a"}, index=0)
    assert ended("chat", thinking + chunk({"content": "b"}, index=1), choices=2) is Exposure.COMMITTED
    assert ended("chat", chunk({"content": "b"}, "stop"), choices=2) is Exposure.COMMITTED
    assert ended("chat", chunk({}, "stop") + chunk({}, "stop", index=1), choices=2) == "complete"


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (candidate({"text": "a"}, finishReason="MAX_TOKENS"), "complete"),
        (sse({"candidates": [{"content": {"parts": None}, "finishReason": "STOP"}]}), "complete"),
        (candidate({"text": "a"}, finishReason="FINISH_REASON_UNSPECIFIED"), Exposure.COMMITTED),
        (sse({"promptFeedback": {"blockReason": "SAFETY"}}), "complete"),
        (candidate({"executableCode": {"code": "1"}}, finishReason="STOP"), Exposure.PROVIDER_TOOL),
        (candidate({"text": "a"}, finishReason="STOP") + candidate({"text": "b"}), Exposure.COMMITTED),
        (candidate({"text": "a"}, finishReason="STOP") + b'data: {"cand', Exposure.COMMITTED),
        (
            candidate({"text": "a", "thought": True}) + b'{\n "error": {\n  "code": 503\n }\n}\n',
            Exposure.THINKING,
        ),
    ],
)
def test_gemini_endings(data, expected):
    assert ended("gemini", data) == expected


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        ({"type": "reasoning", "encrypted_content": "early"}, Exposure.NOTHING),
        ({"type": "shell_call", "environment": {"type": "local"}}, Exposure.NOTHING),
        ({"type": "shell_call", "environment": {"type": "container_auto"}}, Exposure.PROVIDER_TOOL),
        ({"type": "tool_search_call", "execution": "client"}, Exposure.NOTHING),
        ({"type": "tool_search_call", "execution": "server"}, Exposure.PROVIDER_TOOL),
        ({"type": "hologram_call"}, Exposure.COMMITTED),
    ],
)
def test_responses_items(item, expected):
    assert (
        ended("responses", sse({"type": "response.output_item.added", "output_index": 0, "item": item}))
        is expected
    )


def test_a_provider_tool_forbids_a_retry_even_while_it_is_held():
    blocks = [{"type": "tool_use"}, {"type": "server_tool_use"}]
    stream = new_stream("anthropic")
    data = sse(
        *({"type": "content_block_start", "index": i, "content_block": b} for i, b in enumerate(blocks))
    )
    assert (attempt(stream, data), stream.exposure) == (b"", Exposure.PROVIDER_TOOL)


def test_a_terminal_event_that_lacks_only_its_blank_line_gets_one():
    data = stream_of("anthropic", ANSWER)
    assert attempt(new_stream("anthropic"), data[:-2]) == data


def test_other_bedrock_models_are_complete_at_their_metrics():
    first, last = map(InvokeWire().encode, ({"generation": "a"}, {"amazon-bedrock-invocationMetrics": {}}))
    assert ended("bedrock-invoke", first) is Exposure.COMMITTED
    assert ended("bedrock-invoke", first, hold=HOLD_ALL) is Exposure.NOTHING
    assert ended("bedrock-invoke", first + last) == "complete"


VERTEX = "/v1/projects/p/locations/l/publishers"


@pytest.mark.parametrize(
    ("target", "dialect", "model"),
    [
        ("/anthropic/v1/messages", "anthropic", None),
        ("/api/v1/messages/count_tokens", "anthropic", None),
        (f"{VERTEX}/anthropic/models/claude@1:streamRawPredict", "anthropic", "claude@1"),
        (f"{VERTEX}/google/models/gemini-3:streamGenerateContent?alt=sse", "gemini", "gemini-3"),
        ("/v1beta/models/g:streamGenerateContent", "gemini-array", "g"),
        ("/openai/deployments/mine/chat/completions", "chat", "mine"),
        ("/models/chat/completions", "chat", None),
        ("/openai/v1/responses", "responses", None),
        ("/backend-api/codex/responses", "responses", None),
        ("/model/us.a-v1%3A0/converse-stream", "bedrock-converse", "us.a-v1:0"),
        ("/api/generate", "ollama-generate", None),
        ("/v1/threads/t/messages", None, None),
        ("/v1beta/interactions", "interactions", None),
        ("/v1beta/interactions/v1_1/cancel", None, None),
        ("/v1internal:streamGenerateContent?alt=sse", "gemini-code-assist", None),
        ("/v1internal:streamGenerateContent", "gemini-code-assist-array", None),
        ("/v1internal:loadCodeAssist", None, None),
        ("/v1/completions", "completions", None),
        ("/openai/deployments/mine/completions", "completions", "mine"),
        ("/v1/fim/completions", None, None),
        ("/completions", None, None),
    ],
)
def test_paths(target, dialect, model):
    path, _, query = target.partition("?")
    endpoint = find_endpoint(path, query)
    assert (endpoint and endpoint.dialect.name, model_in_path(path)) == (dialect, model)
