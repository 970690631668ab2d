"""Upstreams on other clouds, with fake credentials whose every address is on loopback."""

import json
from functools import cache

from aiohttp import web
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from unbroken.faults.provider import Provider

PLACE = "/projects/p/locations/global"
SETTINGS = {
    "bedrock": {"platform": "bedrock", "sigv4": "eu-west-1"},
    "vertex": {"platform": "vertex"},
    "azure": {"platform": "azure", "api_key": "azure-key"},
}


@cache
def _private_key():
    key = rsa.generate_private_key(65537, 2048)
    encoding, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return key.private_bytes(encoding, form, serialization.NoEncryption()).decode()


class Clouds:
    """`grants` has each request for a Google token, and `token_status` is what they are answered."""

    def __init__(self, serve):
        self.grants = []
        self.token_status = 200
        self._serve = serve

    async def sign_in(self, folder):
        account = {
            "type": "service_account",
            "project_id": "p",
            "client_email": "proxy@p.invalid",
            "private_key": _private_key(),
            "token_uri": str((await self._serve(self._grant)).make_url("/token")),
        }
        (folder / "account.json").write_text(json.dumps(account))

    async def start(self, cloud, *acts):
        """A provider, and the URL that a configuration gives for it."""
        provider = Provider.playing(*acts)
        server = await self._serve(provider.handle, auto_decompress=False, access_log=None)
        return provider, str(server.make_url(PLACE if cloud == "vertex" else "")).rstrip("/")

    async def _grant(self, request):
        self.grants.append(dict(await request.post()))
        if self.token_status != 200:
            return web.json_response({"error": "invalid_grant"}, status=self.token_status)
        return web.json_response({"access_token": "google-token", "expires_in": 3600})
