"""What Code Assist's wrapper adds to Gemini. The matrix runs Gemini CLI itself on it."""

import json

import pytest

from tests.support.core import attempt, new_stream
from tests.support.hearing import SEALED_TEXT, events_of
from tests.support.rig import ANSWER, CALL, again, stream_of
from unbroken.faults.provider import Act, Fault
from unbroken.faults.scripts import APIS, Piece, Reply
from unbroken.recovery.failures import Cause

NAME = "gemini-code-assist"
API = APIS[NAME]
HELLO = API.request["request"]["contents"][0]
CREDITS = {"remainingCredits": [{"creditType": "GOOGLE_ONE_AI", "creditAmount": "9"}]}


@pytest.mark.parametrize("mark", ["", "unbrokenVia10123abcd"])
def test_a_spliced_chunk_keeps_its_wrappers_fields(mark):
    stream = new_stream(NAME)
    attempt(stream, API.pieces(CALL)[0].data, Cause.RESET)
    retry = [*(chunk | CREDITS for _, chunk in API.streamed(again(CALL))), CREDITS]
    seal, *rest = events_of(NAME, attempt(stream, b"".join(map(API.frame, retry)), mark=mark))
    assert stream.failure is None
    assert seal["response"]["candidates"][0]["content"]["parts"] == [{"text": SEALED_TEXT, "thought": True}]
    assert [chunk | {"response": None} for chunk in rest] == [chunk | {"response": None} for chunk in retry]
    assert f'"{mark}{again(CALL).signature}"' in json.dumps(rest)


@pytest.mark.parametrize("method", ["streamGenerateContent?alt=sse", "generateContent", "countTokens"])
async def test_a_fragment_is_removed_inside_the_wrapper(start, method):
    rig = await start(Act(ANSWER))
    thought, said = {"text": f"Stale{SEALED_TEXT}Fresh", "thought": True}, {"text": "Hi"}
    inner = {"contents": [HELLO, {"role": "model", "parts": [thought, said]}, HELLO], "session_id": "s"}
    await rig.send("POST", f"/v1internal:{method}", json=API.request | {"request": inner})
    thought["text"] = "Fresh"
    assert [request.json for request in rig.provider.received] == [API.request | {"request": inner}]


async def test_side_effects_and_the_model_are_found(start):
    rig = await start(Act(ANSWER, Fault("reset", "thinking")), Act(ANSWER))
    result = await rig.ask(NAME, request={"contents": [HELLO], "tools": [{"mcpServers": [{"name": "shop"}]}]})
    record = await rig.record()
    assert (result.loud, rig.requests, record.reason, record.model) == (True, [1], "side_effects", "scripted")


async def test_a_cut_answer_that_is_not_streamed_is_asked_for_again(start):
    rig = await start(Act(ANSWER, Fault("close", "text")), Act(again(ANSWER)))
    result = await rig.send("POST", "/v1internal:generateContent", json=API.request)
    assert result.json == API.unstreamed(again(ANSWER))


async def test_silence_after_a_question_is_retried(start):
    assert (await (await start(Act(Reply()), Act(ANSWER))).ask(NAME)).says(ANSWER)


async def test_a_stream_that_is_one_array_is_recovered_too(start):
    def array(reply):
        body = json.dumps(events_of(NAME, stream_of(NAME, reply))).encode()
        return Piece("text", body), Piece("text", body[:300])

    (_, half), (whole, _) = array(ANSWER), array(again(ANSWER))
    json_type = {"Content-Type": "application/json"}
    rig = await start(Act(pieces=[half], headers=json_type), Act(pieces=[whole], headers=json_type))
    chunks = (await rig.send("POST", "/v1internal:streamGenerateContent", json=API.request)).json
    parts = [part for chunk in chunks for part in chunk["response"]["candidates"][0]["content"]["parts"]]
    assert "".join(part["text"] for part in parts if not part.get("thought")) == ANSWER.text
    assert {"text": SEALED_TEXT, "thought": True} in parts
