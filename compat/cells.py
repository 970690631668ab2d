"""One cell of the matrix: a client, a trouble and a way to the provider. And the rules that cells obey."""

import asyncio
import json
import re
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import msgspec

from compat import job, terminal
from compat.clients import CLIENTS, Launch, base_urls
from compat.entrances import ENTRANCES, TERMINALS
from compat.job import TROUBLES
from compat.judge import Verdict, judge
from compat.sandbox import Sandbox
from compat.task import Task
from unbroken.config import parse
from unbroken.faults.serving import serving
from unbroken.server.running import running
from unbroken.telemetry.record import Observer, Outcome, Record

EVERYONE = CLIENTS | TERMINALS | ENTRANCES
COLUMNS = ("direct", "default", "all", "run")
HEADLESS = ("claude-code", "codex", "gemini-cli", "opencode-messages")
SEEDS = 4
"""Runs of the job for each agent that is cut at any token."""
PROGRESS = 5
"""`timeouts.progress` against pings, in place of a default that would take a quarter of an hour."""
PATIENCE = 60
"""Seconds that a client has to finish once its provider sends only pings."""
_LONGEST_RUN = 240


class Cell(NamedTuple):
    client: str
    trouble: str
    column: str
    seed: int = 0

    def __str__(self) -> str:
        return f"{self.client:<22} {self.trouble:<10} {self.column:<7} {self.seed}"

    @property
    def owed(self) -> int:
        """How many of its cuts the proxy must recover: all but those in text that cannot be taken back."""
        cuts, client = TROUBLES[self.trouble].cuts(self.seed), EVERYONE[self.client]
        if self.column == "all" or client.recovers_late:
            return len(cuts)
        held = 0 if client.api == "Responses" else job.HELD_CHARACTERS  # it announces a final answer
        return sum(not job.is_late(turn, cut, held) for turn, cut in cuts.items())

    @property
    def must_pass(self) -> bool:
        return self.column != "direct" and self.owed == len(TROUBLES[self.trouble].cuts(self.seed))


class Result(msgspec.Struct, frozen=True):
    verdict: Verdict
    cuts: int = 0
    recovered: int = 0
    """Requests that the proxy says it recovered."""
    retracted: int = 0
    step_ins: int = 0
    """Times that the user had to type "continue"."""
    transcript: str = ""


class _Records(Observer, list[Record]):
    def finished(self, record: Record) -> None:
        self.append(record)


def matrix() -> Iterator[Cell]:
    """Other cells fill the long waits, which lie apart because each waiting client takes memory."""
    both = ("direct", "default")
    columns = {"hold": ("all",), "none": ("default",), "late": (*both, "all")}
    columns |= dict.fromkeys(("thinking", "lead-in", "call", "pings", "after-call", "early"), both)
    for trouble, its_columns in columns.items():
        yield from (Cell(client, trouble, column) for client in CLIENTS for column in its_columns)
    yield from (Cell(name, "call", "run") for name, client in CLIENTS.items() if client.agent)
    for client in (*TERMINALS, *HEADLESS):
        yield from (Cell(client, "anywhere", column, seed) for seed in range(SEEDS) for column in both)
    for client in ENTRANCES:
        yield from (Cell(client, t, column) for t in ("lead-in", "call", "late") for column in both)


async def run(cell: Cell, cores: asyncio.Semaphore) -> Result:
    client, records = EVERYONE[cell.client], _Records()
    async with AsyncExitStack() as stack:
        core = await stack.enter_async_context(AsyncExitStack())
        await core.enter_async_context(cores)
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="compat-", ignore_cleanup_errors=True)))
        sandbox = Sandbox(folder)
        task = Task(TROUBLES[cell.trouble], cell.seed, client.call, sandbox.work)
        url = await stack.enter_async_context(serving(task.provider.handle))
        if cell.column in ("default", "all"):
            url = await stack.enter_async_context(_proxy(url, cell, records))
        launch = client.launch(url)
        sandbox.furnish(launch.files)
        if cell.column == "run":
            command = [sys.executable, "-m", "unbroken", "run", "--", *launch.command]
            launch = Launch(command, base_urls(url) | launch.environment)

        if client.terminal:
            result = await _attended(task, sandbox, launch, client.restarts)
        else:
            result = await _headless(task, sandbox, launch, core)
        if not task.requests:
            raise RuntimeError(f"{cell} never asked the provider. It said:\n{result.transcript}")
        closing_line = re.search(r"unbroken: recovered (\d+)", sandbox.stderr)
    return msgspec.structs.replace(
        result,
        cuts=len(task.cuts),
        recovered=int(closing_line[1])
        if closing_line
        else sum(r.outcome is Outcome.RECOVERED for r in records),
        retracted=sum(record.retracted for record in records),
        transcript=f"Cuts by turn: {task.cuts}\n{result.transcript}",
    )


async def _headless(task: Task, sandbox: Sandbox, launch: Launch, core: AsyncExitStack) -> Result:
    """`core` is given up while the client only waits."""
    async with sandbox.running(launch.command, launch.environment) as process:
        ended, waiting = asyncio.create_task(process.wait()), asyncio.create_task(task.waiting.wait())
        await asyncio.wait([ended, waiting], timeout=_LONGEST_RUN, return_when=asyncio.FIRST_COMPLETED)
        waiting.cancel()
        if task.waiting.is_set():
            await core.aclose()
            await asyncio.wait([ended], timeout=task.trouble.lasts + PATIENCE)
            if len(task.requests) > 1:  # it is at work again
                await asyncio.wait([ended], timeout=_LONGEST_RUN)
        verdict = judge(task, process.returncode, sandbox.stdout)
    return Result(verdict, transcript=sandbox.stdout[-3000:] + sandbox.stderr[-2000:])


async def _attended(task: Task, sandbox: Sandbox, launch: Launch, restarting: bool) -> Result:
    exit_code = None
    async with terminal.opened(sandbox, launch.command, launch.environment) as user:
        with suppress(TimeoutError):
            await asyncio.wait_for(user.see_through(task, restarting), _LONGEST_RUN)
            exit_code = 0
    verdict = judge(task, exit_code, user.screen, user.step_ins)
    return Result(verdict, step_ins=user.step_ins, transcript=re.sub(r"\s*\n", "\n", user.screen))


@asynccontextmanager
async def _proxy(upstream: str, cell: Cell, observer: Observer) -> AsyncIterator[str]:
    route: dict[str, object] = {"upstreams": [upstream]}
    if cell.column == "all":
        route["hold"] = "all"
    if cell.trouble == "pings":
        route["timeouts"] = {"progress": f"{PROGRESS}s"}
    async with running(parse(json.dumps({"listen": 0, "routes": {"model": route}}).encode())) as server:
        server.proxy.services.observers.append(observer)
        yield f"{server.url}/model"


def violations(results: dict[Cell, Result]) -> Iterator[tuple[Cell, str]]:
    for cell, result in results.items():
        direct = results.get(cell._replace(column="direct"))
        if cell.must_pass and result.verdict is not Verdict.PASS:
            yield cell, f"must pass, but: {result.verdict}"
        elif cell.column != "direct" and result.recovered < cell.owed:
            yield cell, f"has {cell.owed} cuts for the proxy to recover, and it recovered {result.recovered}"
        elif direct and result.verdict.rank < direct.verdict.rank:
            yield cell, f"is worse than direct: {result.verdict}, against {direct.verdict}"
