"""Reads a client's request within the limits, and works out what it is."""

import asyncio
import math
import re
from collections.abc import Callable
from functools import partial
from typing import TypeVar
from urllib.parse import quote

from aiohttp import web
from msgspec.structs import replace

from unbroken import agents
from unbroken.config import Limits, values
from unbroken.dialects import find_endpoint, model_in_path
from unbroken.dialects.base import Facts
from unbroken.dialects.jsontext import Document, is_mostly_structure, nested_deeper_than
from unbroken.idempotency.key import is_keyed
from unbroken.journal.aliases import FindAlias
from unbroken.recovery import codings
from unbroken.recovery.memory import Share
from unbroken.recovery.policy import HOLD_AUTO, Policy, RetryPolicy
from unbroken.recovery.profile import Profile
from unbroken.recovery.rungs import Rung
from unbroken.telemetry.record import Rejection
from unbroken.transport.rejection import RejectedError
from unbroken.transport.threads import in_a_thread, in_a_thread_if_large
from unbroken.transport.upload import Upload, reserve, too_large
from unbroken.upstreams.headers import Headers
from unbroken.upstreams.outbound import Call, Rest

T = TypeVar("T")

DEPTH_THAT_ALWAYS_PARSES = 800
_STORED_RESPONSE = re.compile(r"(?:(?<=/responses/)|(?<=/interactions/))[^/]+")
_TOKEN_COUNT = re.compile(r"(?:count[_-]?|/input_)tokens(?::rawPredict)?/?$", re.IGNORECASE)
_ABOUT_THE_SERVER = re.compile(r"(?:^|/api/(?:tags|ps|version)|/props|/health\w*|/models(?:/[^/]+)?)/?$")
_SMALL_FILE = 1 << 20
_MOST_NAMED_ITEMS = 2048
_ONE_QUICK_RETRY = RetryPolicy(attempts=2, backoff=0.4, wait=0.2, budget=False)
_PREVIOUS = ("previous_response_id", "previous_interaction_id")


def take_policy(policy: Policy, headers: Headers) -> Policy:
    """Apply and remove the headers that are meant for us."""
    hold, seal = headers.get("Unbroken-Hold"), headers.get("Unbroken-Seal")
    for name in [name for name in headers if name[:9].lower() == "unbroken-"]:
        headers.popall(name, None)
    for name in ("Host", "Content-Length", "Expect"):
        headers.popall(name, None)
    if hold is not None:
        policy = replace(policy, hold=_header("Unbroken-Hold", hold, values.hold))
    if seal is not None:
        policy = replace(policy, seal=_header("Unbroken-Seal", seal, values.seal))
    return policy


def _header(name: str, text: str, parse: Callable[[str], T]) -> T:
    try:
        return parse(text[:100])
    except ValueError as error:
        raise RejectedError(Rejection.BAD_REQUEST, 400, f"the {name} header: {error}") from None


async def read_body(request: web.BaseRequest, call: Call, limits: Limits, share: Share) -> None:
    """Keeps it for a retry, unless it is a large one that we need not read. That is passed on as it comes."""
    if not request.body_exists:
        return
    declared, most = request.content_length or 0, _most_kept(request, call, limits)
    if declared > limits.request_size and most == math.inf:
        raise too_large(limits)
    upload = Upload(request, limits.client_timeout)
    # Bytes count as they arrive: a declared length alone must not let idle clients fill the pool.
    if declared <= most:
        call.body = await upload.keep(most, lambda size: reserve(int(min(size, most)), size, limits, share))
    if not upload.ended:
        call.rest, call.repeatable = Rest(upload.rest(), request.content_length), False


def _most_kept(request: web.BaseRequest, call: Call, limits: Limits) -> float:
    """A model's request, a keyed one and one that we sign are needed whole."""
    is_read = call.method == "POST" and find_endpoint(call.route.upstreams[0].base_path + call.path)
    if is_read or is_keyed(request.headers) or any(upstream.sigv4 for upstream in call.route.upstreams):
        return math.inf
    is_json = "json" in request.headers.get("Content-Type", "")
    return limits.request_size if is_json else min(_SMALL_FILE, limits.request_size)


async def understand(
    call: Call, limits: Limits, share: Share, find_alias: FindAlias, session: agents.Session
) -> None:
    """Fill in the call's dialect, facts and profile. What we cannot read goes through as plain HTTP."""
    path = call.route.upstreams[0].base_path + call.path
    if call.method == "POST" and find_endpoint(path):
        plain = await _decoded(call, limits, share)
        await in_a_thread_if_large(len(plain), lambda: _inspect(call, path, plain, limits))
    if call.dialect is None:
        in_path = _STORED_RESPONSE.search(call.path)
        call.facts = Facts(
            side_effects=call.method not in ("GET", "HEAD"), reference=in_path and in_path.group()
        )
        call.pinned_to = 0
    request = agents.Request(
        call.headers,
        call.api,
        lambda key: call.document and call.document.get(key),
        call.facts.model,
        call.route.upstreams[0].url.raw_host or "",
    )
    call.profile = agents.profile_for(request, session)
    if call.profile.expects_no_ending:
        call.facts = replace(call.facts, simply_ends=True)
    if _is_a_look_up(call):
        call.policy = replace(call.policy, breaker=None, retry=_ONE_QUICK_RETRY)
        call.facts, call.profile = replace(call.facts, side_effects=False), Profile(does_without=True)
    elif call.api is None:  # an agent's patience is for its model's answer, not for a file or a login
        call.profile = agents.profile_of_sdk(request)
    if call.policy.hold == HOLD_AUTO and call.document is not None:
        call.rung = call.profile.rung or (Rung.LEAD_IN if call.facts.offers_tools else Rung.LIVE)
    if call.facts.reference:
        await _follow_reference(call, call.facts.reference, find_alias)
    if call.facts.reference or call.facts.stored:
        await _follow_items(call, find_alias)
    if not call.usable_upstreams():
        asked = f"the model {call.facts.model!r}" if call.facts.model else "a request without a model"
        message = f"no upstream of this route serves {asked} at this path; see their models and platform"
        raise RejectedError(Rejection.BAD_REQUEST, 404, message)


def _is_a_look_up(call: Call) -> bool:
    """A client goes on without a count, a list of models or a server that it finds down, so none waits."""
    if call.method in ("GET", "HEAD"):
        return bool(_ABOUT_THE_SERVER.search(call.path))
    return call.path.endswith("/api/show") or bool(_TOKEN_COUNT.search(call.path))


async def _decoded(call: Call, limits: Limits, share: Share) -> bytes:
    coding = codings.coding_of(call.headers.get("Content-Encoding"))
    if coding is None:
        return call.body
    if coding not in codings.CODINGS:
        return b""
    try:
        plain = await in_a_thread(lambda: codings.decode(coding, call.body, limits.request_size))
    except codings.TooLargeError:
        raise too_large(limits, " once decompressed") from None
    except codings.CodingError:
        raise RejectedError(Rejection.BAD_REQUEST, 400, f"the request's body is not valid {coding}") from None
    reserve(len(plain), len(plain) + len(call.body), limits, share)
    return plain


def _parse(body: bytes, most_depth: int | None) -> Document | None:
    """Measuring depth costs ten times what parsing does, so by default the parser sets the limit."""
    readable = not is_mostly_structure(body)
    document = Document.parse(body) if readable and not most_depth else None
    depth = most_depth or DEPTH_THAT_ALWAYS_PARSES
    if document is None and nested_deeper_than(depth, body):
        message = f"the request's JSON is nested more than {depth} deep (limits.json_depth)"
        raise RejectedError(Rejection.JSON_DEPTH, 400, message)
    return Document.parse(body) if readable and most_depth else document


def _inspect(call: Call, path: str, body: bytes, limits: Limits) -> None:
    endpoint, document = find_endpoint(path, call.query, body), _parse(body, limits.json_depth)
    if endpoint is None or document is None:
        return
    dialect = endpoint.dialect
    facts = dialect.inspect(document, path)
    call.dialect, call.document, call.creates = dialect, document, not endpoint.repeatable
    continues = any(map(call.continues_at, range(len(call.route.upstreams))))
    call.has_markers = dialect.may_hold_markers(path, body)
    call.facts = replace(
        facts,
        model=(facts.model or model_in_path(path) or "")[:128].encode(errors="replace").decode(),
        side_effects=facts.side_effects or not endpoint.repeatable,
        streaming=facts.streaming and endpoint.repeatable,  # Mistral's /conversations streams in its own way
        continuable=facts.streaming and continues and dialect.can_continue(document),
    )
    if call.facts.side_effects:
        call.pinned_to = 0  # containers, conversations and prompts live at one provider
    if call.has_markers and (mark := dialect.bound_to(document)):
        call.pinned_to = call.route.index_of(mark)


async def _follow_reference(call: Call, reference: str, find_alias: FindAlias) -> None:
    real_id, mark = await find_alias(reference) or (reference, None)
    call.pinned_to = (call.pinned_to or 0) if mark is None else call.route.index_of(mark)
    if real_id == reference:
        return
    if call.document is None:
        call.path = _STORED_RESPONSE.sub(lambda _: quote(real_id, safe=""), call.path, count=1)
    elif key := next((key for key in _PREVIOUS if call.document.get(key) == reference), None):
        call.document.set(key, real_id)
    else:
        call.document.within("thread", lambda thread: thread.set("previous_message_id", real_id))


async def _follow_items(call: Call, find_alias: FindAlias) -> None:
    """The client knows a rewritten answer's items by the ids of the attempt that was cut."""
    if call.dialect is None or call.document is None:
        return
    named = await in_a_thread_if_large(len(call.body), partial(call.dialect.named_items, call.document))
    del named[:-_MOST_NAMED_ITEMS]
    found = zip(named, await asyncio.gather(*map(find_alias, named)), strict=True)
    if aliases := {clients_id: alias[0] for clients_id, alias in found if alias and alias[0] != clients_id}:
        call.dialect.replace_items(call.document, aliases)
