"""Bedrock through boto3, with signatures checked as AWS would."""

import asyncio
import hashlib
import hmac
import json
import re
from urllib.parse import quote

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import EventStreamError

from tests.support.rig import ANSWER, again
from unbroken.faults.provider import Act, Fault
from unbroken.faults.scripts import APIS
from unbroken.recovery import timers
from unbroken.upstreams import signing

MODEL = "arn:aws:bedrock:eu-west-1:1:inference-profile/eu.claude-v1:0"
SIGNING = [{"sigv4": "eu-west-1"}]


@pytest.fixture(autouse=True)
def proxys_own_keys(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "PROXY")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "fake")
    signing._session.cache_clear()


def is_signed_by_the_proxy(received):
    scope, names, signature = re.fullmatch(
        r"AWS4-HMAC-SHA256 Credential=PROXY/(.*), SignedHeaders=(.*), Signature=(.*)",
        received.headers["Authorization"],
    ).groups()
    headers = "".join(f"{name}:{received.headers[name]}\n" for name in names.split(";"))
    canonical = "\n".join(
        ["POST", quote(received.target), "", headers, names, hashlib.sha256(received.body).hexdigest()]
    )
    text = "\n".join(
        [
            "AWS4-HMAC-SHA256",
            received.headers["X-Amz-Date"],
            scope,
            hashlib.sha256(canonical.encode()).hexdigest(),
        ]
    )
    key = b"AWS4fake"
    for step in [*scope.split("/"), text]:
        key = hmac.digest(key, step.encode(), "sha256")
    return key.hex() == signature and "host" in names and "eu-west-1/bedrock" in scope


def stream_text(url, operation):
    keys = {"aws_access_key_id": "CLIENT", "aws_secret_access_key": "fake", "aws_session_token": "fake"}
    client = boto3.Session(region_name="us-east-1", **keys).client(
        "bedrock-runtime", endpoint_url=url, config=Config(retries={"max_attempts": 0})
    )
    if operation == "converse":
        events = client.converse_stream(modelId=MODEL, **APIS["bedrock-converse"].request)["stream"]
        deltas = [event.get("contentBlockDelta", {}) for event in events]
    else:
        events = client.invoke_model_with_response_stream(
            modelId=MODEL, body=json.dumps(APIS["bedrock-anthropic"].request)
        )["body"]
        deltas = [json.loads(event["chunk"]["bytes"]) for event in events]
    return "".join(delta.get("delta", {}).get("text", "") for delta in deltas)


@pytest.mark.parametrize("operation", ["converse", "invoke"])
async def test_each_attempt_is_signed_anew_and_boto3_gets_the_answer(start, monkeypatch, operation):
    monkeypatch.setattr(timers, "KEEPALIVE_EVERY", 0.1)
    rig = await start(
        Act(ANSWER, Fault("stall", "thinking")),
        Act(again(ANSWER)),
        upstreams=SIGNING,
        timeouts={"idle": "1.1s"},
    )
    assert await asyncio.to_thread(stream_text, rig.url, operation) == ANSWER.text
    first, second = rig.provider.received
    assert all(map(is_signed_by_the_proxy, (first, second)))
    assert first.headers["X-Amz-Date"] != second.headers["X-Amz-Date"]
    assert (quote(MODEL, safe="") in first.target, "X-Amz-Security-Token" in first.headers) == (True, False)


@pytest.mark.parametrize("operation", ["converse", "invoke"])
async def test_boto3_raises_on_a_cut_that_cannot_be_recovered(start, operation):
    rig = await start(Act(ANSWER, Fault("close", "text")), upstreams=SIGNING)
    with pytest.raises(EventStreamError, match="cause: early_end"):
        await asyncio.to_thread(stream_text, rig.url, operation)


async def test_a_bearer_key_passes_through(start):
    rig = await start(Act(ANSWER), upstreams=SIGNING)
    await rig.ask("bedrock-converse", {"Authorization": "Bearer bedrock-key"})
    assert rig.provider.received[0].headers["Authorization"] == "Bearer bedrock-key"


async def test_missing_credentials_are_explained(start, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.setenv("BOTO_CONFIG", "/dev/null")
    rig = await start(Act(ANSWER), upstreams=SIGNING)
    result = await rig.ask("bedrock-converse")
    assert (result.status, "no AWS credentials" in result.json["message"], rig.requests) == (502, True, [0])
