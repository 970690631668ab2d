"""The providers' APIs, free of I/O. A request's dialect follows from the ending of its path."""

import re
from functools import partial
from urllib.parse import quote, unquote

import msgspec

from unbroken.dialects.anthropic import Anthropic
from unbroken.dialects.base import Dialect, Facts
from unbroken.dialects.bedrock import Converse, Invoke, InvokeAnthropic
from unbroken.dialects.chat import Chat
from unbroken.dialects.gemini import Gemini
from unbroken.dialects.ollama import Ollama
from unbroken.dialects.responses import Responses
from unbroken.dialects.wires.array import JsonArray
from unbroken.dialects.wires.sse import Sse
from unbroken.recovery.policy import Seal
from unbroken.recovery.rungs import Rung
from unbroken.recovery.stream import Stream

ANTHROPIC = Anthropic()
CHAT = Chat()
RESPONSES = Responses()
GEMINI = Gemini("gemini", Sse())
GEMINI_ARRAY = Gemini("gemini-array", JsonArray())
OLLAMA = Ollama("ollama", chat=True)
OLLAMA_GENERATE = Ollama("ollama-generate", chat=False)
CONVERSE = Converse()
INVOKE_ANTHROPIC = InvokeAnthropic()
INVOKE = Invoke()


class Endpoint(msgspec.Struct, frozen=True):
    dialect: Dialect
    repeatable: bool = True
    """False where the provider creates something that lasts; fragments are still removed there."""
    encoded: bool = False
    """Whether the history can come in base64, where a search for markers finds none."""


_ENDINGS = {
    r"/chat/completions": Endpoint(CHAT),
    r"/publishers/mistralai/models/[^/]+:(?:streamR|r)awPredict": Endpoint(CHAT),
    r"/responses(?:/input_tokens|/compact)?": Endpoint(RESPONSES),
    r"/conversations(?:/[^/]+/items)?": Endpoint(RESPONSES, repeatable=False),
    r"(?:^|/v1)/messages(?:/count_tokens)?": Endpoint(ANTHROPIC),
    r"/messages/batches": Endpoint(ANTHROPIC, repeatable=False),
    r"/publishers/anthropic/models/[^/]+:(?:streamR|r)awPredict": Endpoint(ANTHROPIC),
    r"(?::|%3[aA])(?:streamGenerateContent|generateContent|countTokens)": Endpoint(GEMINI),
    r"/cachedContents": Endpoint(GEMINI, repeatable=False),
    r"/api/chat": Endpoint(OLLAMA),
    r"/api/generate": Endpoint(OLLAMA_GENERATE),
    r"/model/[^/]+/converse(?:-stream)?": Endpoint(CONVERSE),
    r"/model/[^/]+/count-tokens": Endpoint(CONVERSE, encoded=True),
    r"/model/[^/]+/invoke(?:-with-response-stream)?": Endpoint(INVOKE),
}
_PATTERNS = [(re.compile(ending + "/?$"), endpoint) for ending, endpoint in _ENDINGS.items()]
_MODEL_IN_PATH = re.compile(r"/(?:model|deployments)/([^/]+)/|/models/([^/]+):[A-Za-z]+$")

DIALECTS = {
    dialect.name: dialect
    for dialect in (*(endpoint.dialect for endpoint in _ENDINGS.values()), GEMINI_ARRAY, INVOKE_ANTHROPIC)
}


class StreamSpec(msgspec.Struct, frozen=True):
    """All that decides what a client receives from given attempts."""

    dialect: str
    facts: Facts
    hold: int
    seal: Seal
    max_event: int
    rung: Rung | None = None

    def build(self) -> Stream:
        dialect = DIALECTS[self.dialect]
        new_reader = partial(dialect.reader, self.facts)
        return Stream(
            new_reader, dialect.envelope(self.facts), self.hold, self.seal, self.max_event, self.rung
        )


def find_endpoint(path: str, query: str = "", body: bytes = b"") -> Endpoint | None:
    """What a POST to the upstream's `path` speaks."""
    for pattern, endpoint in _PATTERNS:
        if not pattern.search(path):
            continue
        if endpoint.dialect is GEMINI and "streamGenerate" in path and "alt=sse" not in query:
            return Endpoint(GEMINI_ARRAY)
        if endpoint.dialect is INVOKE and b'"anthropic_version"' in body:
            return Endpoint(INVOKE_ANTHROPIC)
        return endpoint
    return None


def model_in_path(path: str) -> str | None:
    """Gemini, Vertex, Bedrock and Azure name the model in the URL."""
    match = _MODEL_IN_PATH.search(path)
    return unquote(match[1] or match[2]) if match else None


def with_model_in_path(path: str, model: str) -> str:
    match = _MODEL_IN_PATH.search(path)
    if match is None:
        return path
    start, end = match.span(match.lastindex or 1)
    return path[:start] + quote(model, safe="@") + path[end:]
