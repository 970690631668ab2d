from unbroken.faults.scripts.reply import Events, Json, Reply, argument_pieces, words

_REASONS: dict[str | None, str] = {
    "provider_failure": "network_error",
    "model_failure": "function_call_filter: MALFORMED_FUNCTION_CALL",
    "missing_call": "tool_calls",
    "token_limit": "length",
    "refusal": "content_filter",
}


def _call(tag: str, name: str, arguments: str) -> Json:
    return {"id": f"call_{tag}", "type": "function", "function": {"name": name, "arguments": arguments}}


def unstreamed(reply: Reply) -> Json:
    message: Json = {"role": "assistant", "content": reply.text or None}
    if reply.thinking:
        message["reasoning_content"] = reply.thinking
    if reply.tool:
        message["tool_calls"] = [
            _call(tag, tool.name, reply.arguments(tool)) for tag, tool in reply.calls.items()
        ]
    finish = _REASONS.get(reply.ending, "tool_calls" if reply.tool else "stop")
    return {
        "id": f"chatcmpl-{reply.id}",
        "object": "chat.completion",
        "created": 1798000000,
        "model": reply.model,
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
        "usage": {"prompt_tokens": 7, "completion_tokens": reply.tokens, "total_tokens": 7 + reply.tokens},
    }


def streamed(reply: Reply) -> Events:
    whole = unstreamed(reply)
    head = {key: whole[key] for key in ("id", "object", "created", "model")}
    head["object"] += ".chunk"

    def chunk(delta: Json, finish: str | None = None) -> Json:
        return head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    yield "opening", chunk({"role": "assistant", "content": ""})
    for word in words(reply.thinking):
        yield "thinking", chunk({"reasoning_content": word})
    for word in words(reply.text):
        yield "text", chunk({"content": word})
    for index, (tag, tool) in enumerate(reply.calls.items()):
        yield "tool", chunk({"tool_calls": [{"index": index, **_call(tag, tool.name, "")}]})
        for piece in argument_pieces(tool, reply):
            yield "tool", chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
    yield "terminal", chunk({}, whole["choices"][0]["finish_reason"])
    yield "trailer", head | {"choices": [], "usage": whole["usage"]}
