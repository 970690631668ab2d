"""A provider that refuses a conversation for its shape, in the words of the real ones.

Nothing here uses the dialects, so tests can hold the repairs to it.
"""

import json
from collections.abc import Callable, Iterator
from hashlib import sha256
from itertools import takewhile

from msgspec.structs import replace

from unbroken.faults.provider import Act, Received
from unbroken.faults.scripts import APIS, Reply
from unbroken.faults.scripts.reply import Json

_ANY_SIGNATURE = Reply(id="").signature[:16]
"""How each of ours starts."""


def strict(reply: Reply) -> Callable[[Received], Act]:
    """A script that gives `reply` to any conversation that it accepts."""

    def script(received: Received) -> Act:
        api = next(name for name, each in APIS.items() if each is received.api)
        signed = replace(reply, id=_digest(_turns(received.json)))
        return refusal(api, received.json) or Act(signed)

    return script


def refusal(api: str, request: Json) -> Act | None:
    """The answer to its first flaw, if it has one."""
    message = next(_CHECKS[api](_turns(request)), None) if api in _CHECKS else None
    if message is None:
        return None
    body: Json = {"type": "error", "error": {"type": "invalid_request_error", "message": message}}
    if api.startswith("gemini"):
        body = {"error": {"code": 400, "message": message, "status": "INVALID_ARGUMENT"}}
    elif api.startswith("bedrock"):
        headers = {"x-amzn-errortype": "ValidationException"}
        return Act(status=400, headers=headers, body=json.dumps({"message": message}).encode())
    return Act(status=400, body=json.dumps(body).encode())


def _turns(request: Json) -> list[Json]:
    request = request.get("request", request)
    turns = request.get("messages") or request.get("contents") or request.get("input")
    return turns if isinstance(turns, list) else []


def _digest(turns: list[Json]) -> str:
    """Claude binds its thinking to all that came before it, except the marks for its cache."""
    plain = json.loads(json.dumps(turns), object_hook=lambda fields: fields | {"cache_control": None})
    return sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:12]


def _is_bound_to(turns: list[Json], signature: object) -> bool:
    return signature == Reply(id=_digest(turns)).signature


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def _blocks(message: Json) -> list[Json]:
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _messages(turns: list[Json]) -> Iterator[str]:
    for number, message in enumerate(turns):
        blocks, at = _blocks(message), f"messages.{number}"
        if not blocks:
            yield f"{at}: all messages must have non-empty content"
        elif blocks[-1]["type"] == "thinking":
            yield f"{at}: The final block in an assistant message cannot be `thinking`."
        for place, block in enumerate(blocks):
            if block["type"] == "text" and not block["text"].strip():
                yield "messages: text content blocks must be non-empty"
            if block["type"] == "thinking" and not _is_bound_to(turns[:number], block.get("signature")):
                yield f"{at}.content.{place}: Invalid `signature` in `thinking` block"
            if block["type"] == "tool_use" and not isinstance(block["input"], dict):
                yield f"{at}.content.{place}.tool_use.input: Input should be a valid dictionary"
        yield from _unpaired_in_messages(
            at, blocks, _blocks(turns[number + 1]) if turns[number + 1 :] else []
        )


def _unpaired_in_messages(at: str, blocks: list[Json], following: list[Json]) -> Iterator[str]:
    calls = [block["id"] for block in blocks if block["type"] == "tool_use"]
    leading = [block["tool_use_id"] for block in takewhile(lambda block: "tool_use_id" in block, following)]
    if missing := ", ".join(call for call in calls if call not in leading):
        yield f"{at}: `tool_use` ids were found without `tool_result` blocks immediately after: {missing}."
    if [
        block["tool_use_id"]
        for block in following
        if "tool_use_id" in block and block["tool_use_id"] not in calls
    ]:
        yield f"{at}: unexpected `tool_use_id` found in `tool_result` blocks."


def _converse(turns: list[Json]) -> Iterator[str]:
    by_model = "The model returned the following errors: "
    for number, message in enumerate(turns):
        blocks, at = message["content"], f"messages.{number}"
        if "reasoningContent" in blocks[-1]:
            yield f"{by_model}{at}: The final block in an assistant message cannot be `thinking`."
        for place, block in enumerate(blocks):
            if not block.get("text", "no text").strip():
                yield f"The text field in the ContentBlock object at {at}.content.{place} is blank."
            if "toolUse" in block and not isinstance(block["toolUse"]["input"], dict):
                yield f"The format of the value at {at}.content.{place}.toolUse.input is invalid."
            thought = block.get("reasoningContent", {}).get("reasoningText")
            if thought and not _is_bound_to(turns[:number], thought.get("signature")):
                yield f"{by_model}{at}.content.{place}: Invalid `signature` in `thinking` block"
        following = [block for turn in turns[number + 1 : number + 2] for block in turn["content"]]
        if _ids(blocks, "toolUse") != _ids(following, "toolResult"):
            yield f"Expected toolResult blocks at messages.{number + 1}.content for the following Ids"


def _ids(blocks: list[Json], kind: str) -> list[str]:
    return sorted(block[kind]["toolUseId"] for block in blocks if kind in block)


def _chat(turns: list[Json]) -> Iterator[str]:
    due: list[str] = []
    for number, message in enumerate([*turns, {"role": "end"}]):
        if message["role"] == "tool":
            if message["tool_call_id"] not in due:
                yield "messages with role 'tool' must be a response to a message with 'tool_calls'."
            due = [call for call in due if call != message["tool_call_id"]]
            continue
        if due:
            yield (
                "An assistant message with 'tool_calls' must be followed by tool messages responding to each "
                f"'tool_call_id'. The following tool_call_ids did not have response messages: {due[0]}"
            )
        calls = message.get("tool_calls") or []
        due = [call["id"] for call in calls]
        yield from _assistant_in_chat(number, message, calls) if message["role"] == "assistant" else ()


def _assistant_in_chat(number: int, message: Json, calls: list[Json]) -> Iterator[str]:
    if not (calls or message.get("content")):
        yield f"Invalid request: the message at position {number} with role 'assistant' must not be empty"
    if not all(_is_json(call["function"]["arguments"]) for call in calls):
        yield "Assistant tool call function.arguments must be valid JSON."
    if not all(
        detail["signature"].startswith(_ANY_SIGNATURE) for detail in message.get("reasoning_details", ())
    ):
        yield f"messages.{number}.content.0: Invalid `signature` in `thinking` block"


def _responses(items: list[Json]) -> Iterator[str]:
    for number, item in enumerate(items):
        before, after = items[:number], items[number + 1 :]
        if item.get("type") == "reasoning":
            if not item["encrypted_content"].startswith(_ANY_SIGNATURE):
                yield f"The encrypted content for item {item.get('id')} could not be verified."
            if not (after and after[0].get("id", "").startswith(("msg_", "fc_"))):
                named = f"Item '{item.get('id')}' of type 'reasoning'"
                yield f"{named} was provided without its required following item."
        elif "id" in item and not (before and "id" in before[-1]):
            yield f"Item '{item['id']}' was provided without its required 'reasoning' item."
        if item.get("type") == "function_call":
            if not _is_json(item["arguments"]):
                yield "Unterminated string starting at: line 1 column 10 (char 9)"
            if item["call_id"] not in [later["call_id"] for later in after if "output" in later]:
                yield f"No tool output found for function call {item['call_id']}."
        if "output" in item and item["call_id"] not in [earlier.get("call_id") for earlier in before]:
            yield f"No tool call found for function call output with call_id {item['call_id']}."


def _gemini(turns: list[Json]) -> Iterator[str]:
    signatures = (_ANY_SIGNATURE, "skip_thought_signature_validator")
    for number, content in enumerate(turns):
        calls = [part["functionCall"] for part in content["parts"] if "functionCall" in part]
        if {"text": ""} in content["parts"] and len(content["parts"]) == 1:
            yield "Unable to submit request because it must have a text parameter."
        if not all(
            part.get("thoughtSignature", _ANY_SIGNATURE).startswith(signatures) for part in content["parts"]
        ):
            yield "Corrupted thought signature."
        if not all(isinstance(call.get("args", {}), dict) for call in calls):
            yield f"Invalid value at 'contents[{number}].parts[0].function_call.args'"
        following = [part for turn in turns[number + 1 : number + 2] for part in turn["parts"]]
        if len(calls) != sum("functionResponse" in part for part in following):
            yield (
                "Please ensure that the number of function response parts is equal to the number of "
                "function call parts of the function call turn."
            )


_CHECKS: dict[str, Callable[[list[Json]], Iterator[str]]] = {
    **dict.fromkeys(("anthropic", "bedrock-anthropic"), _messages),
    **dict.fromkeys(("gemini", "gemini-array", "gemini-code-assist"), _gemini),
    "bedrock-converse": _converse,
    "chat": _chat,
    "responses": _responses,
}
