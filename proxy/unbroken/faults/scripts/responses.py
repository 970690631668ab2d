from collections.abc import Iterator

from unbroken.faults.scripts.reply import Events, Json, Part, Reply, argument_pieces, words

_REASONS: dict[str | None, str] = {
    "provider_failure": "upstream_stall",
    "model_failure": "malformed_function_call",
    "token_limit": "max_output_tokens",
    "refusal": "content_filter",
}
_STARTS: dict[str, tuple[Part, Json]] = {
    "reasoning": ("opening", {"summary": [], "encrypted_content": None}),
    "message": ("opening", {"status": "in_progress", "content": []}),
    "function_call": ("tool", {"status": "in_progress", "arguments": ""}),
}


def _item(kind: str, item_id: str, **fields: object) -> Json:
    return {"id": item_id, "type": kind, **fields}


def unstreamed(reply: Reply) -> Json:
    output: list[Json] = []
    if reply.thinking:
        thought = {"type": "summary_text", "text": reply.thinking}
        output += [_item("reasoning", f"rs_{reply.id}", summary=[thought], encrypted_content=reply.signature)]
    if reply.text:
        content = [{"type": "output_text", "text": reply.text, "annotations": [], "logprobs": []}]
        message = _item("message", f"msg_{reply.id}", role="assistant", status="completed", content=content)
        output += [message | ({"phase": reply.phase} if reply.phase else {})]
    for tag, tool in reply.calls.items():
        call = {"call_id": f"call_{tag}", "name": tool.name, "arguments": reply.arguments(tool)}
        output += [_item("function_call", f"fc_{tag}", status="completed", **call)]
    usage = {
        "input_tokens": 7,
        "output_tokens": reply.tokens,
        "total_tokens": 7 + reply.tokens,
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    reason = _REASONS.get(reply.ending)
    return {
        "id": f"resp_{reply.id}",
        "object": "response",
        "created_at": 1798000000,
        "model": reply.model,
        "status": "incomplete" if reason else "completed",
        **({"incomplete_details": {"reason": reason}} if reason else {}),
        "output": output,
        "usage": usage,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
    }


def streamed(reply: Reply) -> Events:
    for number, (part, name, fields) in enumerate(_events(reply)):
        yield part, {"type": f"response.{name}", **fields, "sequence_number": number}


def _events(reply: Reply) -> Iterator[tuple[Part, str, Json]]:
    whole = unstreamed(reply)
    for name in ("created", "in_progress"):
        yield "opening", name, {"response": whole | {"status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(whole["output"]):
        at: Json = {"output_index": index}
        within = at | {"item_id": item["id"]}
        start, unwritten = _STARTS[item["type"]]
        yield start, "output_item.added", at | {"item": item | unwritten}
        if item["type"] == "reasoning":
            within["summary_index"], part = 0, item["summary"][0]
            yield "opening", "reasoning_summary_part.added", within | {"part": part | {"text": ""}}
            for word in words(reply.thinking):
                yield "thinking", "reasoning_summary_text.delta", within | {"delta": word}
            yield "thinking", "reasoning_summary_text.done", within | {"text": reply.thinking}
            yield "thinking", "reasoning_summary_part.done", within | {"part": part}
            yield "signature", "output_item.done", at | {"item": item}
        elif item["type"] == "message":
            within["content_index"], part = 0, item["content"][0]
            yield "opening", "content_part.added", within | {"part": part | {"text": ""}}
            for word in words(reply.text):
                yield "text", "output_text.delta", within | {"delta": word, "logprobs": []}
            yield "text", "output_text.done", within | {"text": reply.text, "logprobs": []}
            yield "text", "content_part.done", within | {"part": part}
            yield "text", "output_item.done", at | {"item": item}
        else:
            for piece in argument_pieces(reply.calls[item["id"].removeprefix("fc_")], reply):
                yield "tool", "function_call_arguments.delta", within | {"delta": piece}
            call = {"name": item["name"], "arguments": item["arguments"]}
            yield "tool", "function_call_arguments.done", within | call
            yield "tool", "output_item.done", at | {"item": item}
    yield "terminal", whole["status"], {"response": whole}
