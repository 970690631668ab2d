from collections.abc import Callable

from unbroken.dialects.base import Dialect, Facts, JsonEnvelope, text_of
from unbroken.dialects.chat.reader import Body, Delta, text_in
from unbroken.dialects.inline import Rejoined
from unbroken.dialects.jsontext import Json, dig, objects
from unbroken.dialects.markers import SEALED_TEXT
from unbroken.recovery.events import CLOSING, DELTA, TEXT, THINKING, Event
from unbroken.recovery.failures import Problem
from unbroken.recovery.policy import Seal

_REASONING = ("reasoning", "thinking")  # how its fields' names begin
_NO_HEAD = {"id": "", "object": "chat.completion.chunk", "created": 0, "model": ""}


def error_body(problem: Problem) -> Json:
    kind = code = "server_error" if problem.status >= 500 else "invalid_request_error"
    if problem.status == 429:
        kind, code = "rate_limit_error", "rate_limit_exceeded"
    return {"error": {"message": problem.message, "type": kind, "param": None, "code": problem.code or code}}


def _names_first_role(body: Body) -> bool:
    return any(choice.delta and choice.delta.role and not choice.index for choice in body.choices or ())


def _is_inline(seal: Json) -> bool:
    return seal.get("content") == SEALED_TEXT


class ChatEnvelope(JsonEnvelope):
    def __init__(self, dialect: Dialect, facts: Facts) -> None:
        super().__init__(dialect, facts)
        self._first = b""  # the first chunk with a choice, which has the id
        self._head: Json | None = None
        self._with_role: set[int] = set()
        self._role_is_early = False  # a keep-alive has named it, and the provider has yet to
        self._seals: dict[int, Json] = {}  # for each choice, the delta that would seal its thinking
        self._details_seen = self._details_shift = 0
        self._splicing = self._has_opaque = False
        self._in_open_tag: dict[int, Rejoined] = {}

    def send(self, event: Event) -> bytes:
        body: Body | None = event.body
        if body is None:
            return event.raw
        repeats_role = self._role_is_early and _names_first_role(body)
        raw = self._splice(event.raw, body) if self._splicing or repeats_role else event.raw
        if event.labels != TEXT | DELTA or self.text is not None or not self._first or repeats_role:
            self._note(event, body)
        return raw

    def ignores_run(self, labels: int) -> bool:
        return not self._splicing

    @property
    def thinks_in_text(self) -> bool:
        return any(map(_is_inline, self._seals.values()))

    def seal(self, mode: Seal) -> bytes:
        seals, self._seals = self._seals, {}
        out = b"".join(self._chunk(index, delta) for index, delta in seals.items())
        if mode is Seal.MESSAGE:
            out += b"".join(self._chunk(index, {}, "interrupted") for index in seals)
            self._first, self._head, self._details_seen = b"", None, 0
            self._with_role.clear()
        else:
            inline = [index for index, delta in seals.items() if _is_inline(delta)]
            self._in_open_tag = {index: Rejoined() for index in (*self._in_open_tag, *inline)}
        self._splicing = mode is not Seal.MESSAGE
        self._details_shift = self._details_seen
        return out

    def keepalive(self, held: Event | None) -> bytes:
        # SDK helpers take the id and model from the first chunk, whatever it is.
        head = self._head_of(held.raw) if held and held.body and not self._first else None
        if not (self._first or head or self.nameless_events):
            return self._filler
        if self._first or self._with_role:
            return self._chunk(0, {}, head=head)
        # LangChain's JavaScript drops the tool calls of an answer whose first chunk has no role.
        self._with_role.add(0)
        self._role_is_early = True
        return self._chunk(0, {"role": "assistant"}, head=head)

    def bare_keepalive(self, held: Event | None) -> bytes:
        """A comment comes only before the first chunk, where one of ours would name the answer."""
        return self.keepalive(held) if self._first else self._filler

    def error(self, problem: Problem) -> bytes:
        return self._wire.encode(error_body(problem))

    def join(self, trim: Callable[[str], str]) -> bytes:
        self._splicing, self._details_shift = True, self._details_seen
        return super().join(trim)

    def _note(self, event: Event, body: Body) -> None:
        if body.choices and not self._first:
            self._first = event.raw
        if body.citations or body.search_results:
            self.text = None  # it names them by number, and a rewrite would search anew
        for choice in body.choices or ():
            delta = choice.delta
            if delta is None:
                continue
            if delta.role:
                self._with_role.add(choice.index or 0)
                self._role_is_early &= bool(choice.index)
            self._has_opaque |= bool(delta.reasoning_opaque and not self._trim)
            if event.labels & THINKING:
                self._note_thinking(delta, self._seals.setdefault(choice.index or 0, {}))
            cites = delta.annotations or dig(delta.context, "citations")
            if event.labels & CLOSING or cites or delta.refusal or delta.audio or delta.images:
                self.text = None
            elif delta.content and self.text is not None and not self._trim:
                self.text.write(text_in(delta.content))

    def _note_thinking(self, delta: Delta, seal: Json) -> None:
        if delta.reasoning_content:
            seal["reasoning_content"] = SEALED_TEXT
        if delta.reasoning:
            seal["reasoning"] = SEALED_TEXT
        if delta.thinks_inline:
            seal["content"] = SEALED_TEXT
        for block in delta.thinking_blocks or ():  # OpenAI's SDK needs its `index`, if it has one
            seal["thinking_blocks"] = [block | {"type": "thinking", "thinking": SEALED_TEXT, "signature": ""}]
        if isinstance(delta.content, list):
            seal["content"] = [{"type": "thinking", "thinking": [{"type": "text", "text": SEALED_TEXT}]}]
        for detail in delta.reasoning_details or ():
            last = {**detail, "summary" if "summary" in detail else "text": SEALED_TEXT}
            if isinstance(detail.get("index"), int):
                last["index"] += self._details_shift
                self._details_seen = max(self._details_seen, last["index"] + 1)
            seal["reasoning_details"] = [last]

    def _splice(self, raw: bytes, body: Body) -> bytes:
        chunk = self._wire.payload(raw)
        if self._first:
            chunk["id"] = self._own_head()["id"]
        for choice, read in zip(objects(chunk.get("choices")), body.choices or (), strict=False):
            delta = choice.get("delta") or {}
            if (choice.get("index") or 0) in self._with_role or self._trim:
                delta.pop("role", None)  # SDK helpers would build "assistantassistant"
            for detail in objects(delta.get("reasoning_details")):
                if isinstance(detail.get("index"), int):
                    detail["index"] += self._details_shift
            if self._trim:
                choice["delta"] = self._continued(delta, read.delta)
            elif rejoined := self._in_open_tag.get(read.index or 0):
                text_ends = bool(read.finish_reason or delta.get("tool_calls") or delta.get("function_call"))
                choice["delta"] = delta | {"content": rejoined.take(text_of(delta.get("content")), text_ends)}
                if rejoined.done:
                    del self._in_open_tag[read.index or 0]
        return self._wire.encode(chunk)

    def _continued(self, delta: Json, read: Delta | None) -> Json:
        rest = {key: value for key, value in delta.items() if not key.startswith(("content", *_REASONING))}
        if text := self._fresh(text_in((read and read.content) or "")):
            rest["content"] = text
        # Gemini's signature, as OpenRouter passes it on, belongs to a call. The next turn needs it.
        details = objects(delta.get("reasoning_details"))
        if signatures := [d for d in details if d.get("data") and "gemini" in text_of(d.get("format"))]:
            rest["reasoning_details"] = signatures
        # So does Copilot's, beside a call. Its clients keep one, and some fail on a second.
        if read and read.reasoning_opaque and read.tool_calls and not self._has_opaque:
            rest["reasoning_opaque"], self._has_opaque = read.reasoning_opaque, True
        return rest

    def _own_head(self) -> Json:
        if self._head is None and self._first:
            self._head = self._head_of(self._first)
        return self._head or _NO_HEAD

    def _head_of(self, raw: bytes) -> Json:
        chunk = self._wire.payload(raw)
        return {key: chunk.get(key) or default for key, default in _NO_HEAD.items()}

    def _chunk(self, index: int, delta: Json, finish: str | None = None, head: Json | None = None) -> bytes:
        choice = {"index": index, "delta": delta, "finish_reason": finish}
        return self._wire.encode({**(head or self._own_head()), "choices": [choice]})
