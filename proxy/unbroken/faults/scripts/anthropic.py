from unbroken.faults.scripts.reply import Events, Json, Reply, argument_pieces, words

_REASONS: dict[str | None, str] = {
    "provider_failure": "error",
    "model_failure": "schema_enforcement_failed",
    "missing_call": "tool_use",
    "token_limit": "max_tokens",
    "refusal": "refusal",
}


def unstreamed(reply: Reply) -> Json:
    content: list[Json] = []
    if reply.thinking:
        content.append({"type": "thinking", "thinking": reply.thinking, "signature": reply.signature})
    if reply.text:
        content.append({"type": "text", "text": reply.text})
    for tag, tool in reply.calls.items():
        content.append({"type": "tool_use", "id": f"toolu_{tag}", "name": tool.name, "input": tool.arguments})
    return {
        "id": f"msg_{reply.id}",
        "type": "message",
        "role": "assistant",
        "model": reply.model,
        "content": content,
        "stop_reason": _REASONS.get(reply.ending, "tool_use" if reply.tool else "end_turn"),
        "stop_sequence": None,
        "usage": {"input_tokens": 7, "output_tokens": reply.tokens},
    }


def streamed(reply: Reply) -> Events:
    whole = unstreamed(reply)
    usage = {"input_tokens": 7, "output_tokens": 0}
    yield (
        "opening",
        {"type": "message_start", "message": whole | {"content": [], "stop_reason": None, "usage": usage}},
    )
    for index, block in enumerate(whole["content"]):
        start, delta, stop = (
            {"type": f"content_block_{step}", "index": index} for step in ("start", "delta", "stop")
        )
        if block["type"] == "thinking":
            yield "opening", start | {"content_block": block | {"thinking": "", "signature": ""}}
            for word in words(reply.thinking):
                yield "thinking", delta | {"delta": {"type": "thinking_delta", "thinking": word}}
            yield "signature", delta | {"delta": {"type": "signature_delta", "signature": reply.signature}}
            yield "signature", stop
        elif block["type"] == "text":
            yield "opening", start | {"content_block": block | {"text": ""}}
            for word in words(reply.text):
                yield "text", delta | {"delta": {"type": "text_delta", "text": word}}
            yield "closing", stop
        else:
            yield "tool", start | {"content_block": block | {"input": {}}}
            for piece in argument_pieces(reply.calls[block["id"].removeprefix("toolu_")], reply):
                yield "tool", delta | {"delta": {"type": "input_json_delta", "partial_json": piece}}
            yield "tool", stop
    ending = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
    yield "closing", {"type": "message_delta", "delta": ending, "usage": {"output_tokens": reply.tokens}}
    yield "terminal", {"type": "message_stop"}
