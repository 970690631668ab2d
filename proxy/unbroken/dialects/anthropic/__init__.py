"""Anthropic Messages."""

from unbroken.dialects.anthropic.envelope import MessageEnvelope, error_body
from unbroken.dialects.anthropic.reader import MessageReader
from unbroken.dialects.base import Dialect, Facts, PrefillStyle, spend_tokens, text_of
from unbroken.dialects.jsontext import Document, Json, dig, objects
from unbroken.dialects.markers import scrub_turns, signature_for
from unbroken.dialects.wires.base import Wire
from unbroken.dialects.wires.sse import NamedSse
from unbroken.recovery.failures import Problem
from unbroken.recovery.roles import Envelope, Prefill, Reader

_SIGNED_FIELD = {"thinking": "signature", "redacted_thinking": "data"}


class Anthropic(Dialect):
    name = "anthropic"
    wire: Wire = NamedSse()
    key_header = "x-api-key"

    def inspect(self, request: Document, path: str) -> Facts:
        container = request.get("container")
        structured = request.get("output_format") or dig(request.get("output_config"), "format")
        return Facts(
            streaming=request.get("stream") is True,
            model=text_of(request.get("model")),
            side_effects=bool(
                request.get("mcp_servers")
                or request.get("thread")
                or text_of(container)
                or dig(container, "id")
                or _answers_a_program(request)
            ),
            continuable=not structured and dig(request.get("tool_choice"), "type") not in ("any", "tool"),
            offers_tools=request.has("tools") and dig(request.get("tool_choice"), "type") != "none",
        )

    def reader(self, facts: Facts, mark: str = "") -> Reader:
        return MessageReader(self.wire, mark)

    def envelope(self, facts: Facts) -> Envelope:
        return MessageEnvelope(self.wire, facts.continuable, self.error_body)

    def error_body(self, problem: Problem) -> Json:
        return error_body(problem)

    def scrub(self, request: Document, mark: str) -> None:
        request.rewrite("messages", lambda messages: _scrub(messages, mark))
        request.rewrite("requests", lambda batch: [_scrub_batch_entry(entry, mark) for entry in batch])

    def sign_whole(self, answer: Json, mark: str) -> list[str]:
        for block in objects(answer.get("content")):
            if field := _SIGNED_FIELD.get(text_of(block.get("type"))):
                block[field] = mark + text_of(block.get(field))
        return []

    def continuation(self, request: Document, prefill: Prefill, style: PrefillStyle) -> bool:
        if [message.get("role") for message in request.last("messages", 1)] != ["user"]:
            return False
        request.append("messages", {"role": "assistant", "content": prefill.text})
        request.remove("thinking")  # the API refuses it beside a prefill
        spend_tokens(request, "max_tokens", prefill.tokens)
        return True


def _answers_a_program(request: Document) -> bool:
    """Whether the last message returns results to code that is waiting in the provider's sandbox."""
    if not request.select("tools", b'"allowed_callers"'):
        return False
    blocks = [block for message in request.last("messages", 2) for block in objects(message.get("content"))]
    return any(dig(block, "caller", "type") not in (None, "direct") for block in blocks)


def _scrub(messages: list[Json], mark: str) -> list[Json]:
    return scrub_turns(messages, lambda block: _usable(block, mark))


def _usable(block: Json, mark: str) -> Json | None:
    field = _SIGNED_FIELD.get(text_of(block.get("type")))
    if field is None:
        return block
    signature = signature_for(mark, block.get(field))
    if signature is None:
        return None
    return {**block, field: signature} if mark else block


def _scrub_batch_entry(entry: Json, mark: str) -> Json:
    messages = objects(dig(entry, "params", "messages"))
    clean = _scrub(messages, mark)
    return entry if clean == messages else {**entry, "params": {**entry["params"], "messages": clean}}
