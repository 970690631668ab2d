"""Sends one message to one receiver. Its URL can hold a secret, so only the scheme is ever logged."""

import asyncio
import re
from collections.abc import Sequence

import msgspec
from multidict import CIMultiDict
from yarl import URL

from unbroken.config import Upstream
from unbroken.transport.client import Client
from unbroken.transport.dial import Dial
from unbroken.upstreams.outbound import Outbound, UpstreamError

PATIENCE = 10.0
# Known by their paths, so that a relay or a mirror of the service counts too.
_DISCORD = re.compile(r"/api(/v\d+)?/webhooks/\d+/[\w-]+/?")
_GOOGLE_CHAT = re.compile(r"/v1/spaces/[\w-]+/messages")
_DISCORDS_LONGEST = 2000


async def deliver(
    url: str, text: str, events: Sequence[msgspec.Struct], client: Client, ca_file: str | None
) -> str | None:
    """Returns what went wrong."""
    scheme = url.partition("://")[0].lower()
    try:
        async with asyncio.timeout(PATIENCE):
            if scheme in ("http", "https"):
                body = msgspec.json.encode(_message(URL(url), text, events))
                trouble = await _post(URL(url), body, client, ca_file)
            else:
                trouble = await asyncio.to_thread(_through_apprise, url, text)
    except UpstreamError as error:
        trouble = error.failure.cause
    except Exception as error:
        trouble = type(error).__name__
    return trouble and f"a notification to a {scheme}:// receiver failed: {trouble}"


def _message(url: URL, text: str, events: Sequence[msgspec.Struct]) -> dict[str, object]:
    """Slack, Mattermost and others show `text`, and pass over the rest."""
    if _DISCORD.fullmatch(url.path):
        content = text if len(text) <= _DISCORDS_LONGEST else text[: _DISCORDS_LONGEST - 1] + "…"
        return {"content": content, "allowed_mentions": {"parse": []}}
    if _GOOGLE_CHAT.fullmatch(url.path):  # it refuses a field that it does not know
        return {"text": text}
    return {"text": text, "events": events}


async def _post(url: URL, body: bytes, client: Client, ca_file: str | None) -> str | None:
    headers = CIMultiDict({"Content-Type": "application/json", "User-Agent": "unbroken"})
    outbound = Outbound(Upstream(url.origin(), ca_file=ca_file), "POST", url, headers, body)
    async with client.send(outbound, Dial(), True) as answer:
        return f"HTTP {answer.status}" if answer.status >= 300 else None


def _through_apprise(url: str, text: str) -> str | None:
    import apprise

    return None if apprise.Apprise(url).notify(text, title="unbroken") else "Apprise could not deliver it"
