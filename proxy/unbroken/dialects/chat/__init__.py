"""OpenAI Chat Completions, as some thirty providers spell it."""

from unbroken.dialects.base import Dialect, Facts, PrefillStyle, count_of, spend_tokens, text_of
from unbroken.dialects.chat.envelope import ChatEnvelope, error_body
from unbroken.dialects.chat.history import scrub
from unbroken.dialects.chat.reader import ChatReader, sign_choices
from unbroken.dialects.jsontext import Document, Json, dig
from unbroken.dialects.wires.sse import Sse
from unbroken.recovery.failures import Problem
from unbroken.recovery.roles import Envelope, Prefill, Reader

# These constrain the answer from its first token, so a continuation would start the structure again.
_STRUCTURED = ("grammar", "json_schema", "structured_outputs", "guided_json", "guided_regex", "guided_choice")


class Chat(Dialect):
    name = "chat"
    wire = Sse()

    def inspect(self, request: Document, path: str) -> Facts:
        choices = count_of(request.get("n"))
        return Facts(
            streaming=request.get("stream") is True,
            model=text_of(request.get("model")),
            side_effects=any(tool.get("type") == "mcp" for tool in request.select("tools", b'"mcp"')),
            choices=choices,
            continuable=choices == 1
            and dig(request.get("response_format"), "type") in (None, "text")
            and request.get("tool_choice") in (None, "auto", "none")
            and not any(map(request.get, _STRUCTURED)),
            offers_tools=(request.has("tools") or request.has("functions"))
            and request.get("tool_choice") != "none",
        )

    def reader(self, facts: Facts, mark: str = "") -> Reader:
        return ChatReader(self.wire, mark, facts.choices)

    def envelope(self, facts: Facts) -> Envelope:
        return ChatEnvelope(self.wire, facts.continuable)

    def error_body(self, problem: Problem) -> Json:
        return error_body(problem)

    def scrub(self, request: Document, mark: str) -> None:
        request.rewrite("messages", lambda messages: scrub(messages, mark))

    def sign_whole(self, answer: Json, mark: str) -> list[str]:
        sign_choices(answer, "message", mark)
        return []

    def continuation(self, request: Document, prefill: Prefill, style: PrefillStyle) -> bool:
        if [message.get("role") for message in request.last("messages", 1)] in ([], ["assistant"]):
            return False
        message: Json = {"role": "assistant", "content": prefill.text}
        if style is PrefillStyle.PLAIN:
            request.set("continue_final_message", True)
            request.set("add_generation_prompt", False)
        else:
            message["prefix"] = True
        request.append("messages", message)
        for key in ("max_tokens", "max_completion_tokens"):
            spend_tokens(request, key, prefill.tokens)
        return True
