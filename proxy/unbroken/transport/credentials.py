"""The proxy's own cloud credentials. Their libraries are optional, and block."""

import asyncio

from unbroken.upstreams.outbound import Outbound


class Credentials:
    def __init__(self) -> None:
        self._asking_google: asyncio.Task[dict[str, str]] | None = None

    async def authorise(self, outbound: Outbound) -> None:
        """For each attempt, since signatures and tokens expire. Raises `CredentialsError`."""
        upstream = outbound.upstream
        if upstream.google_auth:
            # Attempts share one refresh, or a slow token server would hold a thread for each.
            if self._asking_google is None or self._asking_google.done():
                self._asking_google = asyncio.create_task(asyncio.to_thread(_ask_google))
            outbound.headers.update(await asyncio.shield(self._asking_google))
        elif upstream.sigv4 and not outbound.headers.get("Authorization", "").lower().startswith("bearer "):
            await asyncio.to_thread(_sign_for_aws, outbound, upstream.sigv4)


def _ask_google() -> dict[str, str]:
    from unbroken.upstreams import google_tokens

    return google_tokens.token_headers()


def _sign_for_aws(outbound: Outbound, region: str) -> None:
    from unbroken.upstreams import signing

    signing.sign(outbound, region)
