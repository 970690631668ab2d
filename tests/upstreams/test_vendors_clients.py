"""What a cloud gets from the proxy, against what it gets from its vendor's own client for the same call."""

import json
from base64 import b64decode
from urllib.parse import unquote

import anthropic
import openai
import pytest
from google import genai
from google.oauth2.credentials import Credentials

from tests.support.rig import TEXT_THEN_CALL
from unbroken.faults.provider import Act

REPLY = Act(TEXT_THEN_CALL)
QUESTION = [{"role": "user", "content": "Is it raining in Oslo?"}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
CLAUDE = {
    "messages": QUESTION,
    "system": "Be brief.",
    "tools": [{"name": "lookup", "input_schema": SCHEMA}],
    "thinking": {"type": "enabled", "budget_tokens": 2000},
    "betas": ["interleaved-thinking-2025-05-14", "context-1m-2025-08-07"],
}
MEANINGFUL = ("anthropic-beta", "anthropic-version", "x-api-key", "api-key", "x-goog-api-key", "content-type")


def essence(received):
    """All but the time of a signature, and the client's description of itself."""
    body = received.json
    if "/count-tokens" in received.target and "input" in body:
        body = json.loads(b64decode(body["input"]["invokeModel"]["body"]))
    who = received.headers.get("Authorization", "").partition(", Signed")[0]
    headers = {name: received.headers.get(name) for name in MEANINGFUL}
    return {"target": unquote(received.target), "who": who, "body": body, **headers}


async def ask_claude(client, model, how):
    async with client:
        if how == "count":
            return (await client.beta.messages.count_tokens(model=model, **CLAUDE)).input_tokens
        if how == "whole":
            message = await client.beta.messages.create(model=model, max_tokens=4000, **CLAUDE)
        else:
            async with client.beta.messages.stream(model=model, max_tokens=4000, **CLAUDE) as stream:
                message = await stream.get_final_message()
        return [block.to_dict() for block in message.content]


@pytest.mark.parametrize("how", ["stream", "whole", "count"])
async def test_bedrock(behind, how):
    act = Act(body=b'{"inputTokens": 17}') if how == "count" else REPLY
    rig = await behind("bedrock", act, upstream={"models": {"claude-*": "eu.anthropic.claude-*"}})
    ours = await ask_claude(anthropic.AsyncAnthropic(base_url=rig.url, api_key="k"), "claude-opus-5", how)
    vendors = anthropic.AsyncAnthropicBedrock(
        base_url=rig.cloud_url, aws_region="eu-west-1", aws_access_key="PROXY", aws_secret_key="fake"
    )
    model = "anthropic.claude-opus-5" if how == "count" else "eu.anthropic.claude-opus-5"
    assert ours == await ask_claude(vendors, model, how)
    assert essence(rig.cloud.received[0]) == essence(rig.cloud.received[1])


@pytest.mark.parametrize("how", ["stream", "whole", "count"])
async def test_bedrock_mantle(behind, how):
    act = Act(body=b'{"input_tokens": 17}') if how == "count" else REPLY
    upstream = {"models": {"*": "anthropic.*"}, "sigv4": "off", "api_key": "aws-key"}
    rig = await behind("bedrock", act, path="/anthropic", upstream=upstream)
    ours = await ask_claude(anthropic.AsyncAnthropic(base_url=rig.url, api_key="k"), "claude-opus-5", how)
    vendors = anthropic.AsyncAnthropicBedrockMantle(base_url=rig.cloud_url + "/anthropic", api_key="aws-key")
    assert ours == await ask_claude(vendors, "anthropic.claude-opus-5", how)
    proxied, direct = map(essence, rig.cloud.received)
    assert proxied == direct | {"target": direct["target"].removesuffix("?beta=true")}


@pytest.mark.parametrize("how", ["stream", "whole", "count"])
async def test_claude_on_vertex(behind, how):
    act = Act(body=b'{"input_tokens": 17}') if how == "count" else REPLY
    rig = await behind("vertex", act, upstream={"model": "claude-haiku-4-5@20251001"})
    ours = await ask_claude(anthropic.AsyncAnthropic(base_url=rig.url, api_key="k"), "claude-haiku-4-5", how)
    base_url = rig.cloud_url.partition("/projects")[0] + "/v1"
    vendors = anthropic.AsyncAnthropicVertex(
        base_url=base_url, project_id="p", region="global", access_token="google-token"
    )
    assert ours == await ask_claude(vendors, "claude-haiku-4-5@20251001", how)
    assert essence(rig.cloud.received[0]) == essence(rig.cloud.received[1])


async def ask_gemini(client, how):
    call = {"model": "gemini-3-pro", "contents": "Is it raining in Oslo?"}
    config = {
        "system_instruction": "Be brief.",
        "tools": [{"function_declarations": [{"name": "lookup", "parameters_json_schema": SCHEMA}]}],
        "thinking_config": {"include_thoughts": True},
    }
    async with client.aio as aio:
        if how == "count":
            return (await aio.models.count_tokens(**call)).total_tokens
        if how == "whole":
            chunks = [await aio.models.generate_content(**call, config=config)]
        else:
            chunks = [
                chunk async for chunk in await aio.models.generate_content_stream(**call, config=config)
            ]
    return [(part.text, part.function_call) for chunk in chunks for part in chunk.parts or ()]


@pytest.mark.parametrize("how", ["stream", "whole", "count"])
async def test_gemini_on_vertex(behind, how):
    rig = await behind("vertex", Act(body=b'{"totalTokens": 17}') if how == "count" else REPLY)
    ours = await ask_gemini(genai.Client(api_key="k", http_options={"base_url": rig.url}), how)
    vendors = genai.Client(
        vertexai=True,
        project="p",
        location="global",
        credentials=Credentials("google-token"),
        http_options={"base_url": rig.cloud_url.partition("/projects")[0]},
    )
    assert ours == await ask_gemini(vendors, how)
    assert essence(rig.cloud.received[0]) == essence(rig.cloud.received[1])


async def ask_openai(client, model, how):
    async with client:
        if how == "count":
            return (await client.responses.input_tokens.count(model=model, input=QUESTION)).input_tokens
        if how == "responses":
            return (await client.responses.create(model=model, input=QUESTION)).output_text
        if how == "responses-stream":
            async with client.responses.stream(model=model, input=QUESTION) as stream:
                return (await stream.get_final_response()).output_text
        if how == "chat":
            answer = await client.chat.completions.create(model=model, messages=QUESTION)
            return answer.choices[0].message.content
        chunks = await client.chat.completions.create(model=model, messages=QUESTION, stream=True)
        return [choice.delta.content async for chunk in chunks for choice in chunk.choices]


@pytest.mark.parametrize("how", ["chat", "chat-stream", "responses", "responses-stream", "count"])
async def test_azure(behind, how):
    act = Act(body=b'{"input_tokens": 17}') if how == "count" else REPLY
    rig = await behind("azure", act, upstream={"models": {"gpt-5*": "prod-gpt"}})
    ours = await ask_openai(openai.AsyncOpenAI(base_url=rig.url + "/v1", api_key="k"), "gpt-5.5", how)
    dated = openai.AsyncAzureOpenAI(
        azure_endpoint=rig.cloud_url, api_key="azure-key", api_version="2025-04-01"
    )
    assert ours == await ask_openai(dated, "prod-gpt", how)
    # Azure's v1 API, which replaces the dated ones, is called with the plain client.
    plain = openai.AsyncOpenAI(base_url=rig.cloud_url + "/openai/v1", api_key="azure-key")
    assert ours == await ask_openai(plain, "prod-gpt", how)
    proxied, by_dated, by_plain = map(essence, rig.cloud.received)
    assert proxied == by_dated | {"target": by_plain["target"]}
