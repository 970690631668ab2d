from collections.abc import Iterator

from unbroken.faults.scripts.reply import Events, Json, Part, Reply, argument_pieces, words

_STATUSES: dict[str | None, str] = {
    "provider_failure": "failed",
    "missing_call": "requires_action",
    "token_limit": "incomplete",
    "refusal": "incomplete",
}


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _head(reply: Reply, status: str) -> Json:
    return {"id": f"v1_{reply.id}", "object": "interaction", "model": reply.model, "status": status}


def _ending(reply: Reply) -> Json:
    thought = len(words(reply.thinking))
    counts = {"input": 7, "output": reply.tokens - thought, "thought": thought}
    usage = {f"total_{kind}_tokens": count for kind, count in counts.items()}
    status = _STATUSES.get(reply.ending, "requires_action" if reply.tool else "completed")
    return _head(reply, status) | {"usage": usage}


def _call(tag: str, name: str, arguments: Json) -> Json:
    return {"type": "function_call", "id": f"fc_{tag}", "name": name, "arguments": arguments}


def unstreamed(reply: Reply) -> Json:
    thought = {"type": "thought", "summary": [_text(reply.thinking)], "signature": reply.signature}
    output = {"type": "model_output", "content": [_text(reply.text)]}
    calls = [_call(tag, tool.name, tool.arguments) for tag, tool in reply.calls.items()]
    return _ending(reply) | {"steps": [thought] * bool(reply.thinking) + [output] * bool(reply.text) + calls}


def _steps(reply: Reply) -> Iterator[tuple[Part, Json, list[tuple[Part, Json]], Part]]:
    """Each step: the part of its start, how it starts, its deltas, and the part of its stop."""
    if reply.thinking:
        deltas: list[tuple[Part, Json]] = [
            ("thinking", {"type": "thought_summary", "content": _text(word)})
            for word in words(reply.thinking)
        ]
        deltas.append(("signature", {"type": "thought_signature", "signature": reply.signature}))
        yield "opening", {"type": "thought"}, deltas, "signature"
    if reply.text:
        yield "opening", {"type": "model_output"}, [("text", _text(w)) for w in words(reply.text)], "closing"
    for tag, tool in reply.calls.items():
        deltas = [
            ("tool", {"type": "arguments_delta", "arguments": text}) for text in argument_pieces(tool, reply)
        ]
        yield "tool", _call(tag, tool.name, {}), deltas, "tool"


def streamed(reply: Reply) -> Events:
    head = _head(reply, "in_progress")
    yield "opening", {"event_type": "interaction.created", "interaction": head}
    update = {"interaction_id": head["id"], "status": "in_progress"}
    yield "opening", {"event_type": "interaction.status_update", **update}
    for index, (opening, step, deltas, closing) in enumerate(_steps(reply)):
        yield opening, {"event_type": "step.start", "index": index, "step": step}
        for part, delta in deltas:
            yield part, {"event_type": "step.delta", "index": index, "delta": delta}
        yield closing, {"event_type": "step.stop", "index": index}
    yield "terminal", {"event_type": "interaction.completed", "interaction": _ending(reply)}
