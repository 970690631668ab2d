"""Ollama's native /api/chat and /api/generate."""

from unbroken.dialects.base import Dialect, Facts, text_of
from unbroken.dialects.chat.history import scrub
from unbroken.dialects.continuing import append_turns, spend_tokens
from unbroken.dialects.jsontext import Document, Json
from unbroken.dialects.ollama.envelope import OllamaEnvelope
from unbroken.dialects.ollama.reader import OllamaReader
from unbroken.dialects.wires.ndjson import Ndjson
from unbroken.recovery.failures import Problem
from unbroken.recovery.roles import Prefill


class Ollama(Dialect):
    name = "ollama"
    wire = Ndjson()
    reader_class = OllamaReader
    envelope_class = OllamaEnvelope
    paths = ("/api/chat",)
    may_hide_calls = True

    def inspect(self, request: Document, path: str) -> Facts:
        return Facts(
            streaming=request.get("stream") is not False,
            model=text_of(request.get("model")),
            offers_tools=request.has("tools"),
        )

    def error_body(self, problem: Problem) -> Json:
        return {"error": problem.message}

    def scrub(self, request: Document, prefix: str) -> None:
        request.rewrite("messages", lambda messages: scrub(messages, prefix))

    def can_continue(self, request: Document) -> bool:
        return not request.get("format") and request.last_role("messages") not in (None, "assistant")

    def ask_for_rest(self, request: Document, prefill: Prefill, host: str, path: str) -> str:
        append_turns(request, "messages", prefill)
        request.within("options", lambda options: spend_tokens(options, "num_predict", prefill))
        return path


class OllamaGenerate(Ollama):
    name = "ollama-generate"
    paths = ("/api/generate",)

    def is_answer_due(self, request: Document) -> bool:
        """With these it goes on with a text, such as an editor's code, which can be finished already."""
        return super().is_answer_due(request) and not (request.has("suffix") or request.has("raw"))
