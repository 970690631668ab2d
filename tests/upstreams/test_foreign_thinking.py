"""After a change of account, a conversation holds thinking that its provider rejects."""

import json

import pytest

from tests.support.rig import ANSWER
from tests.upstreams.test_fallback import history
from unbroken.faults.provider import Act, Fault
from unbroken.faults.scripts import APIS, Piece

FOREIGN = "signedElsewhere"
INVALID_SIGNATURE = "messages.1.content.0: Invalid `signature` in `thinking` block"
REJECTIONS = {
    "anthropic": {"error": {"type": "invalid_request_error", "message": INVALID_SIGNATURE}},
    "responses": {"error": {"type": "invalid_request_error", "code": "invalid_encrypted_content"}},
    "gemini": {
        "error": {"code": 400, "status": "INVALID_ARGUMENT", "message": "Corrupted thought signature."}
    },
    "bedrock-converse": {"message": f"The model returned the following errors: {INVALID_SIGNATURE}"},
    "chat": {"error": {"message": "Provider returned error", "metadata": {"raw": INVALID_SIGNATURE}}},
}


def rejection(api):
    return Act(status=400, body=json.dumps(REJECTIONS[api]).encode())


def foreign(api):
    message = {"role": "assistant", "content": "Hi", "reasoning_details": [{"signature": FOREIGN}]}
    return {"messages": [message]} if api == "chat" else history(api, FOREIGN)


def carried_it(rig):
    return [FOREIGN.encode() in received.body for received in rig.provider.received]


@pytest.mark.parametrize("api", REJECTIONS)
async def test_one_retry_goes_without_it(start, api):
    rig = await start(rejection(api), Act(ANSWER))
    assert (await rig.ask(api, **foreign(api))).says(ANSWER)
    assert (carried_it(rig), (await rig.record()).outcome) == ([True, False], "recovered")
    assert b"unbroken" not in rig.provider.received[1].body


async def test_so_it_does_for_a_whole_answer_with_side_effects(start):
    rig = await start(rejection("anthropic"), Act(ANSWER))
    result = await rig.ask("anthropic", **foreign("anthropic"), stream=False, mcp_servers=[{}])
    assert (result.json, carried_it(rig)) == (APIS["anthropic"].unstreamed(ANSWER), [True, False])


async def test_a_rejection_inside_a_stream_is_retried_too_and_so_is_a_later_cut(start):
    event = b"event: error\ndata: %b\n\n" % json.dumps({"type": "error"} | REJECTIONS["responses"]).encode()
    rig = await start(
        Act(pieces=[Piece("text", event)]), Act(ANSWER, Fault("reset", "thinking")), Act(ANSWER)
    )
    assert (await rig.ask("responses", **foreign("responses"))).says(ANSWER)
    assert carried_it(rig) == [True, False, False]


@pytest.mark.parametrize("second", [Act(status=400), rejection("gemini")])
async def test_if_that_fails_too_the_client_gets_the_first_400(start, second):
    rig = await start(rejection("anthropic"), second, Act(ANSWER))
    result = await rig.ask("anthropic", **foreign("anthropic"))
    assert (result.status, result.json, rig.requests) == (400, REJECTIONS["anthropic"], [2])


async def test_a_request_without_signed_thinking_is_not_sent_again(start):
    rig = await start(rejection("responses"), Act(ANSWER))
    result = await rig.ask("responses", input=[{"type": "compaction", "encrypted_content": FOREIGN}])
    assert (result.status, rig.requests) == (400, [1])
