"""It has only a reply's text."""

from unbroken.faults.scripts.reply import Events, Json, Reply, words

_REASONS: dict[str | None, str] = {
    "provider_failure": "abort",
    "token_limit": "length",
    "refusal": "content_filter",
}


def _chunk(reply: Reply, text: str, last: bool = False) -> Json:
    reason = _REASONS.get(reply.ending, "stop")
    choice = {"index": 0, "text": text, "logprobs": None, "finish_reason": reason if last else None}
    head = {
        "id": f"cmpl-{reply.id}",
        "object": "text_completion",
        "created": 1798000000,
        "model": reply.model,
    }
    usage = {"prompt_tokens": 7, "completion_tokens": reply.tokens, "total_tokens": 7 + reply.tokens}
    return head | {"choices": [choice]} | ({"usage": usage} if last else {})


def unstreamed(reply: Reply) -> Json:
    return _chunk(reply, reply.text, last=True)


def streamed(reply: Reply) -> Events:
    for word in words(reply.text):
        yield "text", _chunk(reply, word)
    yield "terminal", _chunk(reply, "", last=True)
