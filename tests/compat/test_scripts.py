"""The scripted provider must say what it is told to, or no other test means anything."""

import json

import pytest

from tests.support.hearing import hear
from tests.support.rig import stream_of
from unbroken.faults.scripts import APIS, Reply, ToolCall


@pytest.mark.parametrize("api", APIS)
def test_parallel_calls_with_long_arguments_arrive_apart_and_whole(api):
    first, *others = calls = [ToolCall("write", {"text": letter * 900}, pieces=50) for letter in "abc"]
    reply = Reply("Three files.", "Writing them.", first, parallel=tuple(others))
    heard = hear(api, stream_of(api, reply))
    assert (heard.complete, heard.text) == (True, reply.text)
    assert heard.calls == [json.dumps(call.arguments) for call in calls]
    events = sum(piece.part == "tool" for piece in APIS[api].pieces(reply))
    assert events == 3 if api.startswith(("gemini", "ollama")) else events > 140
