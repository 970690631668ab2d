"""A real Redis, a provider that waits for its cue, and the commands."""

import asyncio
import socket
import subprocess
import time

import trustme
from aiohttp import web
from click.testing import CliRunner

from tests.support.programs import free_port, program
from tests.support.rig import ANSWER
from unbroken.cli import main
from unbroken.faults.scripts import APIS

PASSWORD = "fake-redis-password"
KEYED = {"Idempotency-Key": "turn-1", "Authorization": "Bearer fake-key-of-a"}


class RedisServer:
    def __init__(self, folder, name="redis-server", tls=False):
        self.port = free_port()
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}/0"
        settings = {
            "bind": "127.0.0.1",
            "port": self.port,
            "requirepass": PASSWORD,
            "save": "",
            "dir": folder,
        }
        if tls:
            authority, ca, own = trustme.CA(), folder / "redis-ca.pem", folder / "redis.pem"
            authority.cert_pem.write_to_path(ca)
            authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(own)
            self.url = f"{self.url.replace('redis', 'rediss', 1)}?ssl_ca_certs={ca}"
            settings |= {"port": 0, "tls-port": self.port, "tls-auth-clients": "no"}
            settings |= {"tls-cert-file": own, "tls-key-file": own}
        self._command = [program(name)]
        for setting, value in settings.items():
            self._command += f"--{setting}", str(value)

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        deadline = time.monotonic() + 60
        while True:
            try:
                return socket.create_connection(("127.0.0.1", self.port)).close()
            except ConnectionRefusedError:
                assert time.monotonic() < deadline
                time.sleep(0.01)

    def stop(self):
        self.process.kill()
        self.process.wait()


class Pausing:
    """A provider that stops in the middle of its text until `go` is set."""

    def __init__(self, api="chat", reply=ANSWER):
        pieces = APIS[api].pieces(reply)
        middle = [piece.part for piece in pieces].index("text") + 2
        self.first = b"".join(piece.data for piece in pieces[:middle])
        self.rest = b"".join(piece.data for piece in pieces[middle:])
        self.whole = self.first + self.rest
        self.go, self.left = asyncio.Event(), asyncio.Event()
        self.calls = 0
        self._type = APIS[api].content_type

    async def __call__(self, request):
        await request.read()
        self.calls += 1
        response = web.StreamResponse(headers={"Content-Type": self._type, "Set-Cookie": "session=secret"})
        await response.prepare(request)
        try:
            await response.write(self.first)
            await self.go.wait()
            await response.write(self.rest)
        finally:
            self.left.set()
        return response


async def drop_after(rig, size, headers=KEYED):
    """Read so many bytes, and hang up."""
    async with rig.open("chat", headers) as response:
        data = await response.content.readexactly(size)
        response.close()
    return data


def route_to(rig):
    """The first upstream's URL, for a second proxy."""
    return str(rig.proxy.config.routes["test"].upstreams[0].url)


async def unbroken(*words):
    return await asyncio.to_thread(CliRunner().invoke, main, [str(word) for word in words])


async def eventually(question, seconds=30):
    async with asyncio.timeout(seconds):
        while not (answer := await question()):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    return answer
