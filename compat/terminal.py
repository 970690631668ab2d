"""A user in front of an agent that runs in tmux."""

import asyncio
import os
import signal
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress

from compat.sandbox import Sandbox
from compat.task import FAREWELL, FOLLOW_UP, PROMPT, Task

COLUMNS, ROWS = 120, 200  # tall, so that the whole conversation stays in sight
EXITED = "agent-exited"
_STILL = 3.0  # seconds without a change, after which the agent has stopped
_GLANCE = 0.25


class Terminal:
    def __init__(self, sandbox: Sandbox) -> None:
        self.socket = sandbox.home / "tmux"
        self.command = ["tmux", "-u", "-f", os.devnull, "-S", str(self.socket)]
        self.screen = ""
        self.step_ins = 0
        self._sandbox = sandbox

    async def see_through(self, task: Task, restarting: bool) -> None:
        """Type "continue" whenever the agent stops short, and then ask one more thing."""
        await self._watch(lambda: bool(task.requests))
        while True:
            await self._until_it_stops(task)
            if task.answered:
                break
            self.step_ins += 1
            asked = len(task.requests)
            await self._type("continue")
            await self._watch(lambda asked=asked: len(task.requests) > asked)  # type: ignore[misc]
        if restarting:
            await self._type("/exit")
            await self._watch(lambda: EXITED in self.screen and PROMPT not in self.screen)
            await self.tmux("send-keys", "Enter")
            await self._watch(lambda: PROMPT in self.screen)
            await self._until_it_stops(task)
        await self._type(FOLLOW_UP)
        await self._watch(lambda: FAREWELL in self.screen)

    async def _until_it_stops(self, task: Task) -> None:
        last, since = "", 0.0

        def stopped() -> bool:
            nonlocal last, since
            if self.screen != last or task.streaming or "esc to interrupt" in self.screen:
                last, since = self.screen, time.monotonic()
            return time.monotonic() - since > _STILL

        await self._watch(stopped)

    async def _watch(self, condition: Callable[[], bool]) -> None:
        while True:
            await asyncio.sleep(_GLANCE)
            self.screen = await self.tmux("capture-pane", "-p", "-J", "-S", "-")
            if condition():
                return

    async def _type(self, text: str) -> None:
        seen = self.screen.count(text)
        await self.tmux("send-keys", "-l", text)
        await self._watch(lambda: self.screen.count(text) > seen)
        await asyncio.sleep(2 * _GLANCE)  # an Enter that comes sooner is taken for part of a paste
        await self.tmux("send-keys", "Enter")

    async def tmux(self, *arguments: str) -> str:
        process = await asyncio.create_subprocess_exec(
            *self.command, *arguments, env=self._sandbox.environment, stdout=asyncio.subprocess.PIPE
        )
        return (await process.communicate())[0].decode(errors="replace")


@asynccontextmanager
async def opened(
    sandbox: Sandbox, command: Sequence[str], environment: dict[str, str]
) -> AsyncIterator[Terminal]:
    """`command`, in a tmux server of its own."""
    terminal = Terminal(sandbox)
    async with sandbox.running([*terminal.command, "-D"], environment):
        async with asyncio.timeout(30):
            while not terminal.socket.exists():  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        await terminal.tmux("set-option", "-g", "remain-on-exit", "on")
        window = ["-x", str(COLUMNS), "-y", str(ROWS), "-c", str(sandbox.work)]
        pane = int(await terminal.tmux("new-session", "-d", *window, "-P", "-F", "#{pane_pid}", *command))
        try:
            yield terminal
        finally:
            with suppress(ProcessLookupError):
                os.killpg(pane, signal.SIGKILL)
