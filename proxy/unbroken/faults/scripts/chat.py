import json

from unbroken.faults.scripts.reply import Events, Json, Reply, argument_pieces, words


def unstreamed(reply: Reply) -> Json:
    message: Json = {"role": "assistant", "content": reply.text or None}
    if reply.thinking:
        message["reasoning_content"] = reply.thinking
    if tool := reply.tool:
        function = {"name": tool.name, "arguments": json.dumps(tool.arguments)}
        message["tool_calls"] = [{"id": f"call_{reply.id}", "type": "function", "function": function}]
    return {
        "id": f"chatcmpl-{reply.id}",
        "object": "chat.completion",
        "created": 1798000000,
        "model": reply.model,
        "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls" if tool else "stop"}],
        "usage": {"prompt_tokens": 7, "completion_tokens": reply.tokens, "total_tokens": 7 + reply.tokens},
    }


def streamed(reply: Reply) -> Events:
    whole = unstreamed(reply)
    head = {key: whole[key] for key in ("id", "object", "created", "model")} | {
        "object": "chat.completion.chunk"
    }

    def chunk(delta: Json, finish: str | None = None) -> Json:
        return head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    yield "opening", chunk({"role": "assistant", "content": ""})
    for word in words(reply.thinking):
        yield "thinking", chunk({"reasoning_content": word})
    for word in words(reply.text):
        yield "text", chunk({"content": word})
    if tool := reply.tool:
        function = {"name": tool.name, "arguments": ""}
        yield (
            "tool",
            chunk(
                {
                    "tool_calls": [
                        {"index": 0, "id": f"call_{reply.id}", "type": "function", "function": function}
                    ]
                }
            ),
        )
        for piece in argument_pieces(tool):
            yield "tool", chunk({"tool_calls": [{"index": 0, "function": {"arguments": piece}}]})
    yield "terminal", chunk({}, whole["choices"][0]["finish_reason"])
    yield "trailer", head | {"choices": [], "usage": whole["usage"]}
