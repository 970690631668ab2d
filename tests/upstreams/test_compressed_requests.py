"""Codex compresses its requests for ChatGPT's backend, which says nothing of what a fallback can read."""

import json

from tests.support.rig import ANSWER
from unbroken.faults.provider import Act
from unbroken.faults.scripts import APIS
from unbroken.recovery.codings import zstd


async def test_a_fallback_gets_a_compressed_request_plain(start):
    rig = await start(Act(status=503), fallbacks=[[Act(ANSWER)]])
    api = APIS["responses"]
    body = zstd.compress(json.dumps(api.request).encode())
    result = await rig.send("POST", api.path, data=body, headers={"Content-Encoding": "zstd"})
    first, fallback = (provider.received[0] for provider in rig.providers)
    assert (result.status, first.body, "Content-Encoding" in fallback.headers) == (200, body, False)
    assert json.loads(fallback.body) == api.request
