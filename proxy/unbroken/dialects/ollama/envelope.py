from unbroken.dialects.base import Dialect, Facts, JsonEnvelope, text_of
from unbroken.dialects.inline import Rejoined
from unbroken.dialects.jsontext import Json
from unbroken.dialects.markers import SEALED_TEXT
from unbroken.dialects.ollama.reader import Body, Message
from unbroken.recovery.events import (
    TERMINAL,
    THINKING,
    TOOL,
    Event,
)
from unbroken.recovery.policy import Seal


def _place_of_text(line: Json) -> tuple[Json, str]:
    return (line["message"], "content") if line.get("message") else (line, "response")


class OllamaEnvelope(JsonEnvelope):
    """Lines carry no ids or indexes, so a retry needs no splicing, except into an open `<think>`."""

    def __init__(self, dialect: Dialect, facts: Facts) -> None:
        super().__init__(dialect, facts)
        self._chat = dialect.name == "ollama"
        self._created_at = "1970-01-01T00:00:00Z"
        self._seal: Json = {}
        self._in_open_tag: Rejoined | None = None

    def send(self, event: Event) -> bytes:
        body: Body | None = event.body
        if body and not body.error and (self.text or self._trim):
            message = body.message or Message(body.response)
            text = self._fresh(message.content or "")
            self.text = None if message.images else self.text
            if self._trim:
                return self._continued(self._wire.payload(event.raw), text)
        if event.labels & THINKING:
            inline = "content" if self._chat else "response"
            self._seal[inline if event.body.thinks_inline else "thinking"] = SEALED_TEXT
            self._created_at = event.body.created_at or self._created_at
        return self._rejoined(event, self._in_open_tag) if self._in_open_tag and event.body else event.raw

    @property
    def thinks_in_text(self) -> bool:
        return bool(self._seal.keys() - {"thinking"})

    def seal(self, mode: Seal) -> bytes:
        tag_is_open = mode is not Seal.MESSAGE and (self._in_open_tag or self.thinks_in_text)
        seal, self._seal = self._seal, {}
        out = self._line(seal, done=False) if seal else b""
        self._in_open_tag = Rejoined() if tag_is_open else None
        return out + self._line({}, done=True, done_reason="interrupted") if mode is Seal.MESSAGE else out

    def keepalive(self, held: Event | None) -> bytes:
        return self._line({}, done=False)  # Ollama's own clients fail on a blank line

    def _continued(self, line: Json, text: str) -> bytes:
        holder, field = _place_of_text(line)
        holder.pop("thinking", None)
        holder[field] = text
        return self._wire.encode(line)

    def _rejoined(self, event: Event, rejoined: Rejoined) -> bytes:
        line = self._wire.payload(event.raw)
        holder, field = _place_of_text(line)
        holder[field] = rejoined.take(text_of(holder.get(field)), bool(event.labels & (TOOL | TERMINAL)))
        self._in_open_tag = None if rejoined.done else rejoined
        return self._wire.encode(line)

    def _line(self, fields: Json, **ending: object) -> bytes:
        said: Json = {"message": {"role": "assistant", "content": "", **fields}}
        if not self._chat:
            said = {"response": "", **fields}
        return self._wire.encode(
            {"model": self._facts.model, "created_at": self._created_at, **said, **ending}
        )
