"""Markers in stored conversations. They are written out here because every release must recognise them."""

import base64
import gzip
import json

import pytest

from unbroken.faults.provider import Act

SEALED = "unbroken-sealed-v1"
MARKER = "\n\n[unbroken: thinking was cut here and restarted]\n\n"
VIA = "unbrokenVia10123abcd"
USER = {"role": "user", "content": f"What are {SEALED}, rs_unbroken_ and {MARKER}?"}
FRAGMENT = {"type": "thinking", "thinking": "cut", "signature": SEALED}
FRESH = {"type": "thinking", "thinking": f"It says {MARKER}", "signature": "real"}
CONVERSE_FRAGMENT = {"reasoningContent": {"reasoningText": {"text": "cut", "signature": SEALED}}}


def said(*content, **fields):
    return {"role": "assistant", "content": list(content) or "Hi", **fields}


def thought(text):
    return {"text": text, "thought": True}


def model(*parts):
    return {"role": "model", "parts": list(parts)}


def reference(item_id):
    return {"type": "item_reference", "id": item_id}


CASES = [
    ("/v1/messages", {"messages": [USER, said(FRAGMENT, FRESH)]}, {"messages": [USER, said(FRESH)]}),
    (
        "/v1/messages",
        {"messages": [said(FRAGMENT | {"signature": VIA + "x"}, FRESH)]},
        {"messages": [said(FRESH)]},
    ),
    ("/v1/messages/count_tokens", {"messages": [USER, said(FRAGMENT), USER]}, {"messages": [USER, USER]}),
    (
        "/v1/messages/batches",
        {"requests": [{"params": {"messages": [said(FRAGMENT, FRESH)]}}]},
        {"requests": [{"params": {"messages": [said(FRESH)]}}]},
    ),
    (
        "/v1/chat/completions",
        {"messages": [USER, said(reasoning=f"a{MARKER}b{MARKER}c")]},
        {"messages": [USER, said(reasoning="c")]},
    ),
    (
        "/v1/chat/completions",
        {
            "messages": [
                {"role": "assistant", "content": None, "reasoning_content": f"a{MARKER}".strip()},
                USER,
            ]
        },
        {"messages": [USER]},
    ),
    (
        "/v1/chat/completions",
        {"messages": [said(content=f"<think>\na{MARKER}b\n</think>\n\nHi")]},
        {"messages": [said(content="<think>\nb\n</think>\n\nHi")]},
    ),
    (
        "/v1/responses",
        {"input": [USER, {"type": "reasoning", "encrypted_content": SEALED}, said()]},
        {"input": [USER, said()]},
    ),
    (
        "/v1/responses/input_tokens",
        {"input": list(map(reference, ["msg_0", "rs_1", "rs_unbroken_1", "rs_2"]))},
        {"input": list(map(reference, ["msg_0", "rs_2"]))},
    ),
    (
        "/v1/responses",
        {"input": list(map(reference, ["msg_0", "rs_unbroken_1"]))},
        {"input": [reference("msg_0")]},
    ),
    (
        "/v1beta/models/m:generateContent",
        {"contents": [model(thought(f"a{MARKER}b"), {"text": MARKER})]},
        {"contents": [model(thought("b"), {"text": MARKER})]},
    ),
    (
        "/v1beta/models/m:countTokens",
        {
            "generateContentRequest": {
                "contents": [
                    model(thought("old")),
                    USER,
                    model(thought("a")),
                    model(thought(MARKER)),
                    model(thought("b")),
                ]
            }
        },
        {"generateContentRequest": {"contents": [model(thought("old")), USER, model(thought("b"))]}},
    ),
    ("/api/chat", {"messages": [said(thinking=f"a{MARKER}b")]}, {"messages": [said(thinking="b")]}),
    (
        "/model/m/converse",
        {"messages": [said(CONVERSE_FRAGMENT, {"text": "Hi"})]},
        {"messages": [said({"text": "Hi"})]},
    ),
]


@pytest.mark.parametrize(("path", "sent", "forwarded"), CASES)
async def test_fragments_are_removed_and_nothing_else(start, path, sent, forwarded):
    rig = await start(Act())
    await rig.send("POST", path, json=sent)
    await rig.send(
        "POST", path, data=gzip.compress(json.dumps(sent).encode()), headers={"Content-Encoding": "gzip"}
    )
    assert [received.json for received in rig.provider.received] == [forwarded] * 2


@pytest.mark.parametrize(
    "path", ["/v1/messages", "/v1/chat/completions", "/v1/responses", "/v1/models/m:generateContent"]
)
async def test_a_request_that_only_quotes_a_marker_passes_byte_for_byte(start, path):
    quotes = [
        USER,
        {"role": "tool", "content": MARKER, "reasoning": MARKER},
        {"role": "user", "content": [FRAGMENT]},
    ]
    body = json.dumps(dict.fromkeys(("messages", "input", "contents"), quotes), indent=1).encode()
    rig = await start(Act())
    await rig.send("POST", path, data=body)
    assert rig.provider.received[0].body == body


async def test_what_is_not_edited_keeps_its_bytes(start):
    odd = b'{"role":"user", "content":"\\u00e9", "n": 1.50}'
    rig = await start(Act())
    await rig.send(
        "POST",
        "/v1/messages",
        data=b'{"top_p":1e0,"messages":[%b,%b]}' % (odd, json.dumps(said(FRAGMENT)).encode()),
    )
    assert rig.provider.received[0].body == b'{"top_p":1e0,"messages":[%b]}' % odd


async def test_half_a_surrogate_pair_does_not_hide_a_fragment(start):
    rig, half = await start(Act()), {"role": "user", "content": "cut \ud83d"}
    await rig.send("POST", "/v1/messages", json={"messages": [half, said(FRAGMENT)]})
    assert rig.provider.received[0].json == {"messages": [half]}


async def test_a_fragment_is_removed_from_the_encoded_request_whose_tokens_bedrock_counts(start):
    def counting(*blocks):
        request = {"messages": [{"role": "assistant", "content": blocks}]}
        encoded = base64.b64encode(json.dumps(request, separators=(",", ":")).encode())
        return {"input": {"invokeModel": {"body": encoded.decode()}}}

    fragment, text = {"type": "thinking", "signature": "unbroken-sealed-v1"}, {"type": "text", "text": "Hi"}
    rig = await start(Act(body=b"{}"))
    for sent in (counting(fragment, text), {"input": {"invokeModel": {"body": "é"}}}):
        await rig.send("POST", "/model/m/count-tokens", json=sent)
    assert [received.json for received in rig.provider.received] == [counting(text), sent]
