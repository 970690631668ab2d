from typing import Any

from unbroken.faults.scripts.reply import Events, Json, Reply, ToolCall, words

_REASONS: dict[str | None, str] = {
    "provider_failure": "error",
    "model_failure": "malformed_function_call",
    "missing_call": "tool_calls",
    "token_limit": "length",
    "refusal": "content_filter",
}


def _line(reply: Reply, done: bool = False, **message: Any) -> Json:
    reason = _REASONS.get(reply.ending, "stop")
    ending = {"done_reason": reason, "prompt_eval_count": 7, "eval_count": reply.tokens} if done else {}
    head = {"model": reply.model, "created_at": "2026-12-01T00:00:00Z"}
    return head | {"message": {"role": "assistant", "content": "", **message}, "done": done, **ending}


def _calls(*tools: ToolCall) -> Json:
    calls = [{"function": {"name": tool.name, "arguments": tool.arguments}} for tool in tools]
    return {"tool_calls": calls} if calls else {}


def unstreamed(reply: Reply) -> Json:
    return _line(
        reply, done=True, content=reply.text, thinking=reply.thinking, **_calls(*reply.calls.values())
    )


def streamed(reply: Reply) -> Events:
    for word in words(reply.thinking):
        yield "thinking", _line(reply, thinking=word)
    for word in words(reply.text):
        yield "text", _line(reply, content=word)
    for tool in reply.calls.values():
        yield "tool", _line(reply, **_calls(tool))
    yield "terminal", _line(reply, done=True)
