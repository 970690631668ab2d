"""Packets are really dropped, so this file runs itself in a network namespace."""

import asyncio
import json
import subprocess
import sys

import aiohttp

from compat import sandbox
from tests.support import network
from tests.support.programs import ROOT, lacking
from tests.support.rig import ANSWER, CALL, Rig, again, until
from unbroken.commands.options import run_loop
from unbroken.config import Address, parse
from unbroken.faults.provider import Act, Fault, Provider
from unbroken.faults.serving import serving
from unbroken.server.running import running


def test_a_dead_path_shows_with_every_timer_off():
    try:
        sandbox.check()
    except sandbox.SandboxError as error:
        lacking(f"a network namespace ({error})")
    command = sandbox.offline([sys.executable, "-m", "tests.transport.test_dead_paths"])
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {"in a call": ["reset", "tool"], "in the pool": ["reset", "waiting"]}


async def dies(pooled):
    provider = Provider.playing(
        Act(ANSWER) if pooled else Act(CALL, Fault("stall", "tool")), Act(again(CALL))
    )
    requests = []

    async def handle(request):
        requests.append(request)
        if len(requests) == 2 and pooled:
            return await asyncio.Future()  # it came by the dead path
        return await provider.handle(request)

    async with serving(handle, Address(network.REMOTE, 0)) as url, aiohttp.ClientSession() as session:
        route = {
            "upstreams": [url],
            "timeouts": dict.fromkeys(("idle", "silence", "progress", "hedge"), "off"),
        }
        settings = {"listen": 0, "journal": False, "routes": {"test": route}}
        async with running(parse(json.dumps(settings).encode())) as server:
            rig = Rig(server, [provider], session)
            if pooled:
                await rig.ask()
                network.kill_path(requests[0])
            asking = asyncio.create_task(rig.ask())
            if not pooled:
                await until(
                    lambda: any(t.record.stages[-1][1] == "holding" for t in rig.proxy.turns.values())
                )
                network.kill_path(requests[0])
            assert (await asking).says(CALL)
            cut = (await rig.record(1 + pooled)).attempts[0]
            return cut.cause, cut.phase


async def both():
    return dict(zip(("in a call", "in the pool"), await asyncio.gather(dies(False), dies(True)), strict=True))


if __name__ == "__main__":
    network.add_remote_address()
    print(json.dumps(run_loop(both())))
