"""A client's request, and what it becomes for one upstream."""

from urllib.parse import unquote

import msgspec
from yarl import URL

from unbroken.config import Route, Upstream
from unbroken.config.values import is_credential
from unbroken.dialects import model_in_path, with_model_in_path
from unbroken.dialects.base import Dialect, Facts
from unbroken.dialects.jsontext import Document
from unbroken.recovery.codings import CODINGS
from unbroken.recovery.policy import Policy
from unbroken.recovery.roles import Continue, Prefill
from unbroken.recovery.rungs import Rung
from unbroken.upstreams.headers import KEY_HEADERS, KEY_PARAMETERS, Headers, sendable, split_query


class Call(msgspec.Struct, kw_only=True):
    """A client's request, understood."""

    route: Route
    policy: Policy
    """The route's, with what the request's own headers chose."""
    method: str
    path: str
    """What follows the route's name, escaped as it came."""
    query: str
    headers: Headers
    body: bytes = b""
    dialect: Dialect | None = None
    document: Document | None = None
    facts: Facts = Facts()
    rung: Rung | None = None
    has_markers: bool = False
    creates: bool = False
    """Whether it makes something that lasts, such as a batch. Its answer is only relayed."""
    pinned_to: int | None = None
    """The only upstream that can answer it."""

    def continues_at(self, index: int) -> Continue:
        """The way to continue text that an upstream declares, if this request's API has it."""
        how = self.route.upstreams[index].continues
        return Continue.NO if how is Continue.PREFILL and self.facts.prompt_only else how


class Outbound(msgspec.Struct):
    upstream: Upstream
    method: str
    url: URL
    headers: Headers
    body: bytes


def needs_editing(call: Call, index: int) -> bool:
    edited = call.document is not None and call.document.edited
    return bool(edited or call.has_markers or index or call.route.upstreams[index].model)


def build(call: Call, index: int, prefill: Prefill | None = None) -> Outbound:
    """The original request, byte for byte, unless this upstream needs it changed."""
    upstream = call.route.upstreams[index]
    headers, query = _credentials(call, upstream)
    path, body = upstream.base_path + call.path, call.body

    if call.dialect and call.document and (prefill or needs_editing(call, index)):
        document = call.document.copy()
        document.edited = call.document.edited
        if call.has_markers or index:
            call.dialect.scrub(document, call.route.mark(index))
        if upstream.model and model_in_path(path):
            path = with_model_in_path(path, upstream.model)
        if upstream.model and (document.get("model") is not None or not model_in_path(path)):
            document.set("model", upstream.model)
        if prefill:
            path = call.dialect.ask_for_rest(document, prefill, upstream.url.host or "", path)
        if document.edited:
            body = document.encode()
            for name in ("Content-Encoding", "Content-MD5", "Content-Digest"):
                headers.popall(name, None)

    if call.facts.streaming or (call.dialect and call.facts.side_effects):  # its head may leave early
        headers["Accept-Encoding"] = "identity"
    elif call.dialect and "Accept-Encoding" in headers:
        # An error can hide in the body, so we must be able to read it.
        offers = (offer.strip() for offer in headers["Accept-Encoding"].split(","))
        readable = [offer for offer in offers if offer.partition(";")[0] in CODINGS]
        headers["Accept-Encoding"] = ", ".join(readable) or "identity"
    for name, value in upstream.headers:
        headers[name] = str(value)

    # Built from parts: joining or parsing would let a path name another host, and rewrite its escapes.
    origin = upstream.url
    url = URL.build(
        scheme=origin.scheme,
        authority=origin.raw_authority,
        path=path or "/",
        query_string=query,
        encoded=True,
    )
    return Outbound(upstream, call.method, url, sendable(headers), body)


def _credentials(call: Call, upstream: Upstream) -> tuple[Headers, str]:
    headers = call.headers.copy()
    first = call.route.upstreams[0]
    trusted = upstream is first or upstream.forward_credentials or _origin(upstream.url) == _origin(first.url)
    if trusted and not upstream.api_key:
        return headers, call.query

    for name in KEY_HEADERS if trusted else [name for name in headers if is_credential(name)]:
        headers.popall(name, None)
    is_key = KEY_PARAMETERS.__contains__ if trusted else is_credential
    query = "&".join(parameter for name, parameter in split_query(call.query) if not is_key(unquote(name)))
    if upstream.api_key:
        name = _key_header(call, upstream)
        headers[name] = f"Bearer {upstream.api_key}" if name == "Authorization" else str(upstream.api_key)
    return headers, query


def _origin(url: URL) -> tuple[str, str | None, int | None]:
    return url.scheme, url.host, url.port


def _key_header(call: Call, upstream: Upstream) -> str:
    path = upstream.base_path + call.path
    if "/openai/deployments/" in path:
        return "api-key"
    if call.dialect:
        return call.dialect.key_header(path)
    if "anthropic-version" in call.headers:
        return "x-api-key"
    return "x-goog-api-key" if "/v1beta/" in path and "/openai/" not in path else "Authorization"
