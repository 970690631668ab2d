"""Finds out whether an upstream goes on from a prefill. One that ignores it answers anew, and says nothing.

The probe is two requests for one token: a greeting, and the same with a prefill of one token. If the turn
stays open, their prompts differ by exactly that token. A template that closes the turn adds several.
"""

import asyncio
from contextlib import suppress

from msgspec.structs import replace

from unbroken.dialects.base import Facts
from unbroken.dialects.jsontext import Document
from unbroken.dialects.whole import judge_message
from unbroken.recovery.buffered import SMALL
from unbroken.recovery.policy import Continue
from unbroken.recovery.roles import Prefill
from unbroken.transport.client import Client
from unbroken.transport.dial import Dial
from unbroken.upstreams import outbound
from unbroken.upstreams.outbound import Call

_ONE_TOKEN = Prefill("A", Continue.PREFILL)
_TIME_LIMIT = 20.0
_CHOOSING_THE_TEMPLATE = ("model", "anthropic_version", "chat_template_kwargs", "provider")


class Prefills:
    """One turn's. The next asks again, since a cut often means that the server was restarted."""

    def __init__(self, call: Call, client: Client) -> None:
        self._call = call
        self._client = client
        self._honoured: dict[int, bool] = {}

    async def proven(self, prefill: Prefill | None, upstream: int) -> Prefill | None:
        """`prefill`, or a rewrite in its place. Raises `UpstreamError`."""
        dialect = self._call.dialect
        # Without turns, a prefill is only a longer prompt.
        if not (prefill and prefill.how is Continue.PREFILL and dialect and dialect.takes_note):
            return prefill
        if not self._honoured.get(upstream):
            self._honoured[upstream] = await self._probe(upstream)
        return prefill if self._honoured[upstream] else replace(prefill, how=Continue.PROMPT)

    async def _probe(self, upstream: int) -> bool:
        """A reasoning model's template ends the two prompts differently, unless its thinking is off."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_TIME_LIMIT):
                for thinking in (True, False):
                    greeting = _greeting(self._call, thinking)
                    bare = await self._prompt_tokens(greeting, upstream, None)
                    prefilled = bare and await self._prompt_tokens(greeting, upstream, _ONE_TOKEN)
                    if not prefilled or prefilled == bare + 1:
                        return bool(prefilled)
        return False

    async def _prompt_tokens(self, call: Call, upstream: int, prefill: Prefill | None) -> int:
        """0 if the upstream does not say."""
        assert call.dialect is not None
        body = bytearray()
        async with self._client.send(outbound.build(call, upstream, prefill), Dial(), fresh=True) as answer:
            await answer.pump(lambda data: body.extend(data[: SMALL - len(body)]))
        _, usage = judge_message("application/json", bytes(body), call.dialect.reader(call.facts))
        return (usage and usage.input_tokens) or 0


def _greeting(call: Call, thinking: bool) -> Call:
    """The client's request to the same model, with nothing of its conversation, and not streamed."""
    document = Document({})
    for key in _CHOOSING_THE_TEMPLATE:
        if call.document and call.document.has(key):
            document.set(key, call.document.get(key))
    if not thinking:
        document.set("chat_template_kwargs", {"enable_thinking": False})
    document.set("messages", [{"role": "user", "content": "Hi"}])
    document.set("max_tokens", 1)
    headers = outbound.without_request_identity(call.headers)
    headers["Accept-Encoding"] = "identity"
    path = call.path.replace("/invoke-with-response-stream", "/invoke").replace(":streamRaw", ":raw")
    facts = Facts(model=call.facts.model)
    return replace(
        call, path=path, headers=headers, document=document, facts=facts, has_markers=False, mend=None
    )
