"""What each fault costs a real client in seconds, directly and through the proxy on default settings.

Each trial is a process with a network of its own, in which the provider seems far away.
"""

import asyncio
import json
import sys
import time
from contextlib import AsyncExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp

from compat import sandbox
from compat.clients import CLIENTS
from tests.support import network
from unbroken.config import Address, parse
from unbroken.faults.provider import Act, Fault, Provider
from unbroken.faults.scripts import Reply, ToolCall
from unbroken.faults.serving import serving
from unbroken.server.running import running

WHO = {"claude-code": "Claude Code", "anthropic-messages": "Anthropic SDK"}
DOWN_FOR, LONGEST, LESSONS, PACE = 30, 420, 20, 0.02
FAULTS = {
    "Reset in a call": Fault("reset", "tool"),
    "Stall before output": Fault("stall", "headers"),
    "Stall in thinking": Fault("stall", "thinking"),
    "Stall in a call": Fault("stall", "tool"),
    "Dead path in a call": Fault("stall", "tool"),
    f"Provider down (503) for {DOWN_FOR} s": None,
}
TOOLS = {
    "claude-code": ToolCall("Bash", {"command": "true"}),
    "anthropic-messages": ToolCall("save", {"note": "x"}),
}
RESULT = b'"tool_result"'


class Trial:
    """A turn of thinking, a sentence and a call. It is over when the call's result comes back."""

    def __init__(self, client, fault):
        self.provider = Provider(self._act)
        self.armed, self.began, self.done = False, None, asyncio.Event()
        self._client, self._fault, self._first = client, fault, None

    async def handle(self, request):
        if self.armed and self.began is None:
            self._first = request
        return await self.provider.handle(request)

    def _act(self, received):
        if received.api is None or "count" in received.target or b'"tools"' not in received.body:
            return Act(status=404)
        if RESULT in received.body:
            self.done.set()
            return Act(Reply(text="Done."))
        reply = Reply(
            "I should look. " * 10, "Let me check.", TOOLS[self._client], id=str(len(self.provider.received))
        )
        first, self.began = self.began is None, self.began or time.monotonic()
        if self.armed and FAULTS[self._fault] is None and time.monotonic() < self.began + DOWN_FOR:
            return Act(status=503)
        if self.armed and first and self._fault.startswith("Dead"):
            asyncio.get_running_loop().call_later(1.5, network.kill_path, self._first)
        return Act(reply, FAULTS[self._fault] if self.armed and first else None, pace=PACE)

    async def seconds(self, url):
        """From the turn's first request to its result, or how it ended instead."""
        self.began, self.done = None, asyncio.Event()
        with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            home, launch = sandbox.Sandbox(Path(folder)), CLIENTS[self._client].launch(url)
            home.furnish(launch.files)
            (home.work / "save").symlink_to("/bin/true")
            async with home.running(launch.command, launch.environment) as process:
                waits = [asyncio.create_task(process.wait()), asyncio.create_task(self.done.wait())]
                await asyncio.wait(waits, timeout=LONGEST, return_when=asyncio.FIRST_COMPLETED)
                if self.began is None:
                    raise RuntimeError(f"{self._client} never asked:\n{home.stderr[-2000:]}")
                if self.done.is_set():
                    return time.monotonic() - self.began
                return f"over {LONGEST}" if process.returncode is None else "turn lost"


async def try_one(client, fault, column):
    network.add_remote_address()
    trial = Trial(client, fault)
    async with AsyncExitStack() as stack:
        url = await stack.enter_async_context(serving(trial.handle, Address(network.REMOTE, 0)))
        if column == "default":
            settings = {"listen": 0, "journal": False, "routes": {"model": url}}
            url = (
                await stack.enter_async_context(running(parse(json.dumps(settings).encode())))
            ).url + "/model"
        healthy = await trial.seconds(url)
        ordinary = next(r for r in trial.provider.received if b'"tools"' in r.body and r.api)
        async with aiohttp.ClientSession() as session:

            async def lesson():
                async with session.post(url + ordinary.target, data=ordinary.body) as response:
                    await response.read()

            await asyncio.gather(*(lesson() for _ in range(LESSONS)))
        trial.armed = True
        troubled = await trial.seconds(url)
    return troubled if isinstance(troubled, str) else f"{max(troubled - healthy, 0):.0f}"


async def table():
    cells = [(client, column) for client in WHO for column in ("direct", "default")]

    async def cell(delay, *trial):
        await asyncio.sleep(delay)  # starting is all the work that a client does here
        command = sandbox.offline([sys.executable, "-m", "benchmarks.lost_time", *trial])
        process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
        output, _ = await process.communicate()
        if process.returncode:
            raise RuntimeError(f"{trial} failed")
        return output.decode().strip()

    trials = [(client, fault, column) for fault in FAULTS for client, column in cells]
    results = iter(await asyncio.gather(*(cell(4 * number, *trial) for number, trial in enumerate(trials))))
    rows = [["", *(f"{WHO[client]}, {column}" for client, column in cells)], ["---", *["--:"] * len(cells)]]
    rows += [[fault, *(next(results) for _ in cells)] for fault in FAULTS]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(asyncio.run(try_one(*sys.argv[1:]) if sys.argv[1:] else table()))
