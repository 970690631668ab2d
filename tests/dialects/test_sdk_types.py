"""Every event, block, delta and finish reason that the installed SDKs know has a label of ours.

So an update of those dependencies shows what is new.
"""

import json
from typing import Annotated, get_args, get_origin

import anthropic.types
import anthropic.types.beta
import botocore.session
import ollama
import openai.types.chat.chat_completion_chunk as chat
import openai.types.responses
import pytest
from google.genai import types as gemini
from google.genai._gaos.types import interactions
from openai.types.responses.response import IncompleteDetails

from tests.support.core import new_stream
from unbroken.dialects.chat.reader import Delta
from unbroken.dialects.jsontext import Document
from unbroken.dialects.ollama.reader import Message
from unbroken.dialects.tools import have_side_effects
from unbroken.recovery.ending import STOPS
from unbroken.recovery.events import UNKNOWN

BEDROCK = botocore.session.Session().get_service_model("bedrock-runtime")


def leaves(annotation):
    """The classes of a union, or the values of a literal."""
    parts = get_args(annotation)[: 1 if get_origin(annotation) is Annotated else None]
    if not parts:
        return [] if annotation is type(None) else [annotation]
    return [leaf for part in parts for leaf in leaves(part)]


def values(model, field):
    return leaves(model.model_fields[field].annotation)


def types_in(*unions):
    found = {name for union in unions for model in leaves(union) for name in values(model, "type")}
    assert found
    return sorted(found)


def members(shape):
    return sorted(BEDROCK.shape_for(shape).members)


def unknown(api, *payloads):
    """Whether the reader itself has no label for the last of these events."""
    reader = new_stream(api).reader
    return bool([reader.label(reader.decoder.decode(json.dumps(p))) for p in payloads][-1] & UNKNOWN)


def test_finish_reasons():
    reasons = {
        *leaves(anthropic.types.StopReason),
        *leaves(anthropic.types.beta.BetaStopReason),
        *values(chat.Choice, "finish_reason"),
        *values(IncompleteDetails, "reason"),
        *(reason.value for reason in gemini.FinishReason),
        *(
            status
            for status in leaves(interactions.InteractionSseEventInteractionStatus)
            if isinstance(status, str)
        ),
        *BEDROCK.shape_for("StopReason").enum,
    } - {"FINISH_REASON_UNSPECIFIED"}
    assert len(reasons) > 30
    assert [reason for reason in reasons if reason.lower() not in STOPS] == []


@pytest.mark.parametrize(("sdk", "prefix"), [(anthropic.types, ""), (anthropic.types.beta, "Beta")])
def test_anthropic(sdk, prefix):
    def start(kind):
        return {"type": "content_block_start", "content_block": {"type": kind}}

    blocks = getattr(sdk, f"{prefix}RawContentBlockStartEvent").model_fields["content_block"].annotation
    assert [kind for kind in types_in(blocks) if unknown("anthropic", start(kind))] == []

    deltas = types_in(getattr(sdk, f"{prefix}RawContentBlockDelta"))
    events = {kind: {"type": "content_block_delta", "delta": {"type": kind}} for kind in deltas}
    in_text = [kind for kind, event in events.items() if unknown("anthropic", start("text"), event)]
    assert in_text == ["input_json_delta"]  # which has the label of its call

    fields = {"message": {}, "delta": {"type": "text_delta"}, "content_block": {"type": "text"}}
    kinds = types_in(getattr(sdk, f"{prefix}RawMessageStreamEvent"))
    assert [kind for kind in kinds if unknown("anthropic", start("text"), {"type": kind, **fields})] == []


def test_responses():
    def added(kind):
        return {"type": "response.output_item.added", "output_index": 0, "item": {"type": kind}}

    items = types_in(openai.types.responses.ResponseOutputItem)
    assert [kind for kind in items if unknown("responses", added(kind))] == []

    # An event of a tool has the label of its item, which must be the one that its name says.
    def is_known(kind):
        family = kind.split(".")[1] if "." in kind else ""
        item = max((item for item in items if family.startswith(item)), key=len, default="message")
        fields = {"output_index": 0, "item": {"type": "message"}, "part": {}}
        return not unknown("responses", added(item), {"type": kind, **fields})

    assert [kind for kind in types_in(openai.types.responses.ResponseStreamEvent) if not is_known(kind)] == []


def test_chat_and_ollama():
    assert set(chat.ChoiceDelta.model_fields) - set(Delta.__struct_fields__) == set()
    assert set(ollama.Message.model_fields) - set(Message.__struct_fields__) == {"role", "tool_name"}


def test_gemini():
    fields = [field.alias for field in gemini.Part.model_fields.values()]
    chunks = {field: {"candidates": [{"content": {"parts": [{field: {}}]}}]} for field in fields}
    assert [field for field, chunk in chunks.items() if unknown("gemini", chunk)] == []


def test_interactions():
    def start(kind):
        return {"event_type": "step.start", "index": 0, "step": {"type": kind}}

    def known(union, field="type"):
        return {model.model_fields[field].default for model in leaves(union)} - {"UNKNOWN"}

    steps, deltas = known(interactions.Step), known(interactions.StepDeltaData)
    assert min(len(steps), len(deltas)) > 20
    assert [kind for kind in steps if unknown("interactions", start(kind))] == []
    events = {kind: {"event_type": "step.delta", "delta": {"type": kind}} for kind in deltas}
    assert [kind for kind, event in events.items() if unknown("interactions", event)] == []

    fields = start("thought") | {"delta": {"type": "text"}}
    kinds = known(interactions.InteractionSSEEvent, "event_type")
    assert [k for k in kinds if unknown("interactions", start("thought"), fields | {"event_type": k})] == []

    acting = {
        kind: have_side_effects([Document.parse(b'{"type": "%b"}' % kind.encode())])
        for kind in known(interactions.Tool)
    }
    assert [kind for kind, acts in acting.items() if acts] == ["mcp_server"]


def test_bedrock():
    api = "bedrock-converse"
    events = [name for name in members("ConverseStreamOutput") if not name.endswith("Exception")]
    bodies = {"contentBlockDelta": {"delta": {"text": "a"}}}
    assert [name for name in events if unknown(api, {name: bodies.get(name, {})})] == []

    starts = {name: {"contentBlockStart": {"start": {name: {}}}} for name in members("ContentBlockStart")}
    assert [name for name, start in starts.items() if unknown(api, start)] == []

    def is_known(name):
        start = starts.get(name, {"messageStart": {}})
        return not unknown(api, start, {"contentBlockDelta": {"delta": {name: {}}}})

    assert [name for name in members("ContentBlockDelta") if not is_known(name)] == []
