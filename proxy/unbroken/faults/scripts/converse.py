from unbroken.faults.scripts.reply import Events, Json, Part, Reply, argument_pieces, words

_REASONS: dict[str | None, str] = {
    "provider_failure": "error",
    "model_failure": "malformed_tool_use",
    "missing_call": "tool_use",
    "token_limit": "max_tokens",
    "refusal": "guardrail_intervened",
}


def unstreamed(reply: Reply) -> Json:
    content: list[Json] = []
    if reply.thinking:
        content.append(
            {"reasoningContent": {"reasoningText": {"text": reply.thinking, "signature": reply.signature}}}
        )
    if reply.text:
        content.append({"text": reply.text})
    for tag, tool in reply.calls.items():
        content.append(
            {"toolUse": {"toolUseId": f"tooluse_{tag}", "name": tool.name, "input": tool.arguments}}
        )
    return {
        "output": {"message": {"role": "assistant", "content": content}},
        "stopReason": _REASONS.get(reply.ending, "tool_use" if reply.tool else "end_turn"),
        "usage": {"inputTokens": 7, "outputTokens": reply.tokens, "totalTokens": 7 + reply.tokens},
        "metrics": {"latencyMs": 1},
    }


def streamed(reply: Reply) -> Events:
    whole = unstreamed(reply)
    yield "opening", {"messageStart": {"role": "assistant"}}
    for index, block in enumerate(whole["output"]["message"]["content"]):
        at: Json = {"contentBlockIndex": index}
        deltas: list[tuple[Part, Json]] = []
        if "reasoningContent" in block:
            deltas = [("thinking", {"reasoningContent": {"text": word}}) for word in words(reply.thinking)]
            deltas.append(("signature", {"reasoningContent": {"signature": reply.signature}}))
        elif "text" in block:
            deltas = [("text", {"text": word}) for word in words(reply.text)]
        else:
            tool = reply.calls[block["toolUse"]["toolUseId"].removeprefix("tooluse_")]
            start = {key: block["toolUse"][key] for key in ("toolUseId", "name")}
            yield "tool", {"contentBlockStart": at | {"start": {"toolUse": start}}}
            deltas = [("tool", {"toolUse": {"input": piece}}) for piece in argument_pieces(tool, reply)]
        for part, delta in deltas:
            yield part, {"contentBlockDelta": at | {"delta": delta}}
        yield "closing" if "text" in block else deltas[-1][0], {"contentBlockStop": at}
    yield "terminal", {"messageStop": {"stopReason": whole["stopReason"]}}
    yield "trailer", {"metadata": {key: whole[key] for key in ("usage", "metrics")}}
