from collections.abc import Callable

from unbroken.faults.scripts.reply import Events, Json, Reply, words

_REASONS: dict[str | None, str] = {
    "provider_failure": "ERROR",
    "model_failure": "MALFORMED_FUNCTION_CALL",
    "token_limit": "MAX_TOKENS",
    "refusal": "SAFETY",
}


def _chunk(reply: Reply, parts: list[Json], last: bool = False) -> Json:
    candidate = {"content": {"role": "model", "parts": parts}, "index": 0}
    chunk = {"candidates": [candidate], "modelVersion": reply.model, "responseId": f"gem_{reply.id}"}
    if not last:
        return chunk
    usage = {"promptTokenCount": 7, "candidatesTokenCount": reply.tokens, "totalTokenCount": 7 + reply.tokens}
    return chunk | {
        "candidates": [candidate | {"finishReason": _REASONS.get(reply.ending, "STOP")}],
        "usageMetadata": usage,
    }


def _parts(reply: Reply, split: Callable[[str], list[str]]) -> Events:
    for word in split(reply.thinking):
        yield "thinking", {"text": word, "thought": True}
    for word in split(reply.text):
        yield "text", {"text": word}
    for number, tool in enumerate(reply.calls.values()):
        signed = {} if number else {"thoughtSignature": reply.signature}  # only a step's first call is
        yield "tool", {"functionCall": {"name": tool.name, "args": tool.arguments}, **signed}


def unstreamed(reply: Reply) -> Json:
    return _chunk(reply, [part for _, part in _parts(reply, lambda text: [text] * bool(text))], last=True)


def streamed(reply: Reply) -> Events:
    for kind, part in _parts(reply, words):
        yield kind, _chunk(reply, [part])
    yield "terminal", _chunk(reply, [{"text": ""}], last=True)
