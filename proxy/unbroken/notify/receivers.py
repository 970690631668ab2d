"""Sends one message to one receiver. Its URL can hold a secret, so only the scheme is ever logged."""

import asyncio
from collections.abc import Sequence

import msgspec
from multidict import CIMultiDict
from yarl import URL

from unbroken.config import Upstream
from unbroken.telemetry.logs import log
from unbroken.transport.client import Client, Dial, UpstreamError
from unbroken.upstreams.outbound import Outbound

PATIENCE = 10.0


async def deliver(url: str, text: str, events: Sequence[msgspec.Struct], client: Client) -> None:
    scheme = url.partition("://")[0].lower()
    try:
        async with asyncio.timeout(PATIENCE):
            if scheme in ("http", "https"):
                trouble = await _post(URL(url), msgspec.json.encode({"text": text, "events": events}), client)
            else:
                trouble = await asyncio.to_thread(_through_apprise, url, text)
    except UpstreamError as error:
        trouble = error.failure.cause
    except Exception as error:
        trouble = type(error).__name__
    if trouble:
        log.warning("a notification to a %s:// receiver failed: %s", scheme, trouble)


async def _post(url: URL, body: bytes, client: Client) -> str | None:
    headers = CIMultiDict({"Content-Type": "application/json", "User-Agent": "unbroken"})
    async with client.send(
        Outbound(Upstream(url.origin()), "POST", url, headers, body), Dial(), True
    ) as answer:
        return f"HTTP {answer.status}" if answer.status >= 300 else None


def _through_apprise(url: str, text: str) -> str | None:
    import apprise

    return None if apprise.Apprise(url).notify(text, title="unbroken") else "Apprise could not deliver it"
