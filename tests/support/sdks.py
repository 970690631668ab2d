"""Each vendor's SDK reads one stream, through its helper if it has one, and says what it made of it."""

import asyncio
import json
from contextlib import asynccontextmanager
from typing import NamedTuple

import anthropic
import boto3
import ollama
import openai
from botocore.config import Config
from google import genai

HELLO = [{"role": "user", "content": "Hello"}]


class Read(NamedTuple):
    text: str
    calls: list
    """The arguments of each, or their text if that is not JSON."""
    finished: bool


def _arguments(text):
    try:
        return json.loads(text)
    except ValueError:
        return text


@asynccontextmanager
async def _anthropic(url):
    async def read(model):
        async with client.messages.stream(model=model, max_tokens=99, messages=HELLO) as stream:
            message = await stream.get_final_message()
        text = "".join(block.text for block in message.content if block.type == "text")
        calls = [block.input for block in message.content if block.type == "tool_use"]
        return Read(text, calls, message.stop_reason in ("end_turn", "tool_use"))

    async with anthropic.AsyncAnthropic(base_url=url, api_key="fake", max_retries=0) as client:
        yield read


@asynccontextmanager
async def _chat(url):
    async def read(model):
        async with client.chat.completions.stream(model=model, messages=HELLO) as stream:
            [choice] = (await stream.get_final_completion()).choices
        calls = [_arguments(call.function.arguments) for call in choice.message.tool_calls or ()]
        return Read(choice.message.content or "", calls, choice.finish_reason in ("stop", "tool_calls"))

    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="fake", max_retries=0) as client:
        yield read


@asynccontextmanager
async def _responses(url):
    async def read(model):
        async with client.responses.stream(model=model, input=HELLO) as stream:
            response = await stream.get_final_response()
        calls = [_arguments(item.arguments) for item in response.output if item.type == "function_call"]
        return Read(response.output_text, calls, response.status == "completed")

    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="fake", max_retries=0) as client:
        yield read


@asynccontextmanager
async def _gemini(url):
    async def read(model):
        chunks = [
            chunk async for chunk in await client.models.generate_content_stream(model=model, contents="Hi")
        ]
        parts = [part for chunk in chunks for part in chunk.parts or ()]
        text = "".join(part.text or "" for part in parts if not part.thought)
        reasons = [candidate.finish_reason for chunk in chunks for candidate in chunk.candidates or ()]
        return Read(
            text, [part.function_call.args for part in parts if part.function_call], reasons[-1:] == ["STOP"]
        )

    async with genai.Client(api_key="fake", http_options={"base_url": url}).aio as client:
        yield read


@asynccontextmanager
async def _interactions(url):
    async def read(model):
        events = [
            event async for event in await client.interactions.create(model=model, input="Hi", stream=True)
        ]
        if errors := [event.error for event in events if event.event_type == "error"]:
            raise RuntimeError(errors)  # the SDK leaves that to its caller
        deltas = [event.delta for event in events if event.event_type == "step.delta"]
        arguments = "".join(delta.arguments for delta in deltas if delta.type == "arguments_delta")
        steps = [event.step.type for event in events if event.event_type == "step.start"]
        ends = {event.interaction.status for event in events if event.event_type == "interaction.completed"}
        return Read(
            "".join(delta.text for delta in deltas if delta.type == "text"),
            [_arguments(arguments)] * steps.count("function_call"),
            bool(ends & {"completed", "requires_action"}),
        )

    options = {"base_url": url, "retry_options": {"attempts": 1}}
    async with genai.Client(api_key="fake", http_options=options).aio as client:
        yield read


@asynccontextmanager
async def _ollama(url):
    async def read(model):
        lines = [line async for line in await client.chat(model, HELLO, stream=True)]
        calls = [call.function.arguments for line in lines for call in line.message.tool_calls or ()]
        text = "".join(line.message.content or "" for line in lines)
        return Read(text, calls, any(line.done_reason == "stop" for line in lines))

    async with ollama.AsyncClient(url) as client:
        yield read


@asynccontextmanager
async def _converse(url):
    def read(model):
        messages = [{"role": "user", "content": [{"text": "Hello"}]}]
        events = list(client.converse_stream(modelId=model, messages=messages)["stream"])
        deltas = [event["contentBlockDelta"]["delta"] for event in events if "contentBlockDelta" in event]
        arguments = "".join(delta["toolUse"]["input"] for delta in deltas if "toolUse" in delta)
        reasons = {event["messageStop"]["stopReason"] for event in events if "messageStop" in event}
        calls = [_arguments(arguments) for event in events if "contentBlockStart" in event]
        return Read(
            "".join(d.get("text", "") for d in deltas), calls, bool(reasons & {"end_turn", "tool_use"})
        )

    keys = {"aws_access_key_id": "fake", "aws_secret_access_key": "fake"}
    config = Config(region_name="us-east-1", retries={"total_max_attempts": 1})
    client = boto3.client("bedrock-runtime", endpoint_url=url, config=config, **keys)
    yield lambda model: asyncio.to_thread(read, model)
    client.close()


SDKS = {
    "anthropic": _anthropic,
    "chat": _chat,
    "responses": _responses,
    "gemini": _gemini,
    "interactions": _interactions,
    "ollama": _ollama,
    "bedrock-converse": _converse,
}
