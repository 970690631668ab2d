"""What a platform provides: an envelope for the request, and an adapter that takes the answer out of one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from unbroken.config import Upstream
from unbroken.dialects.base import Dialect, text_of
from unbroken.dialects.jsontext import Document, Json, dig, dumps, loads, objects
from unbroken.recovery.failures import Problem
from unbroken.recovery.messages import Answered
from unbroken.upstreams.headers import Headers

_MOST_OF_A_SMALL_BODY = 1 << 16


class Draft(msgspec.Struct, kw_only=True):
    """A request in the client's API, which a platform edits in place."""

    upstream: Upstream
    dialect: Dialect | None
    model: str
    """The platform's name for it."""
    streaming: bool
    path: str
    """The client's at first, and in the end the whole path at the upstream."""
    query: str
    headers: Headers
    document: Document

    @property
    def api(self) -> str:
        return self.dialect.name if self.dialect else ""


class Adapter(ABC):
    """Turns one attempt's body into what the client's own provider would have sent."""

    content_type = "application/json"

    @abstractmethod
    def feed(self, data: bytes) -> bytes: ...

    def end(self) -> bytes:
        return b""


class SmallBody(Adapter):
    """Converts a body once all of it is there."""

    def __init__(self, convert: Callable[[bytes], bytes]) -> None:
        self._convert = convert
        self._body = b""

    def feed(self, data: bytes) -> bytes:
        self._body += data[: _MOST_OF_A_SMALL_BODY - len(self._body)]
        return b""

    def end(self) -> bytes:
        return self._convert(self._body)


class Platform(ABC):
    apis: tuple[str, ...]
    """The names of the dialects that it can wrap."""
    own_paths: tuple[str, ...] = ()
    """What shows in a path that the client has done the wrapping itself."""

    def takes(self, api: str | None, model: str) -> bool:
        return api in self.apis and bool(model.strip("."))  # it becomes a segment of the path

    @abstractmethod
    def wrap(self, draft: Draft) -> None: ...

    def key_header(self, draft: Draft) -> str:
        return "Authorization"

    def unwrapper(self, draft: Draft, content_type: str, most_per_event: int) -> Adapter | None:
        """For a 200. None if it is in the client's shape already."""
        return None

    def adapt(self, draft: Draft, answer: Answered, most_per_event: int) -> Adapter | None:
        """Returns the adapter for an answer's body, and edits its head to match."""
        headers, adapter = answer.headers, None
        if draft.dialect is None or "Content-Encoding" in headers:
            return None
        if answer.status == 200:
            adapter = self.unwrapper(draft, headers.get("Content-Type", ""), most_per_event)
        elif answer.status >= 300:
            # A redirect would take the client, and its key, somewhere that it did not choose.
            answer.status = answer.status if answer.status >= 400 else 502
            name = headers.get("x-amzn-errortype", "").partition(":")[0]
            adapter = SmallBody(partial(_reshape_error, draft.dialect, answer.status, name))
        if adapter:
            headers["Content-Type"] = adapter.content_type
            headers.popall("Content-Length", None)
        return adapter


def error_for(dialect: Dialect, status: int, name: str, body: bytes) -> Json:
    """A platform's error in the client's shape. Its own name for it stays, for verdicts and records."""
    said = _first_object(body)
    words = (dig(said, "error", "message"), said.get("message"), said.get("Message"), said.get("error"))
    message = next(filter(text_of, words), None) or body[:500].decode(errors="replace").strip()
    name = name or text_of(dig(said, "error", "status"))
    problem = Problem(status, message or f"HTTP {status}", name or None, overload=status in (503, 529))
    error = dialect.error_body(problem)
    if name and "code" not in error["error"]:
        error["error"]["details"] = {"error_code": name}
    return error


def _reshape_error(dialect: Dialect, status: int, name: str, body: bytes) -> bytes:
    said, wanted = _first_object(body), error_for(dialect, status, name, body)
    return dumps(said if wanted.keys() <= said.keys() and dig(said, "error", "message") else wanted)


def _first_object(body: bytes) -> Json:
    """Google puts a stream's error in a list."""
    value: Any = None
    with suppress(ValueError):
        value = loads(body)
    return next(iter(objects([value]) or objects(value)), {})
