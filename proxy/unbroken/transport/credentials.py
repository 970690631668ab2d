"""The proxy's own cloud credentials. Their libraries are optional, and block."""

import asyncio

from unbroken.upstreams.outbound import Outbound


async def authorise(outbound: Outbound) -> None:
    """For each attempt, since signatures and tokens expire. Raises `CredentialsError`."""
    upstream = outbound.upstream
    if upstream.google_auth:
        await asyncio.to_thread(_with_google, outbound)
    elif upstream.sigv4 and not outbound.headers.get("Authorization", "").lower().startswith("bearer "):
        await asyncio.to_thread(_with_aws, outbound, upstream.sigv4)


def _with_google(outbound: Outbound) -> None:
    from unbroken.upstreams import google_tokens

    google_tokens.authorise(outbound)


def _with_aws(outbound: Outbound, region: str) -> None:
    from unbroken.upstreams import signing

    signing.sign(outbound, region)
