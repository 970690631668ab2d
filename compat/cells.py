"""One cell of the matrix: a client, a trouble and a way to the provider. And the rules that cells obey."""

import asyncio
import json
import sys
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import msgspec

from compat.clients import CLIENTS, base_urls
from compat.sandbox import Sandbox
from compat.task import TROUBLES, Task, Verdict
from unbroken.config import parse
from unbroken.faults.serving import serving
from unbroken.server.running import running
from unbroken.telemetry.record import Observer, Outcome, Record

COLUMNS = {"direct": "Direct", "default": "Default", "all": "`hold: all`", "run": "`unbroken run`"}
PROGRESS = 5
"""`timeouts.progress` against pings, in place of a default that would take a quarter of an hour."""
PATIENCE = 60
"""Seconds that a client has to finish once its provider sends only pings."""
_LONGEST_RUN = 180


class Cell(NamedTuple):
    client: str
    trouble: str
    column: str

    @property
    def exists(self) -> bool:
        if self.column == "run":
            return self.trouble == "thinking" and CLIENTS[self.client].agent
        return self.column == {"none": "default", "hold": "all"}.get(self.trouble, self.column)

    @property
    def must_pass(self) -> bool:
        """Text that a client has seen cannot be taken back; all else is the proxy's to recover."""
        return self.column != "direct" and (self.trouble, self.column) != ("text", "default")


class Result(msgspec.Struct, frozen=True):
    verdict: Verdict
    recovered: bool = False
    """Whether the proxy says that it recovered a request."""
    transcript: str = ""


class _Outcomes(Observer):
    def __init__(self) -> None:
        self.counts: Counter[Outcome | None] = Counter()

    def finished(self, record: Record) -> None:
        self.counts[record.outcome] += 1


def select(clients: Iterable[str], troubles: Iterable[str], columns: Iterable[str]) -> list[Cell]:
    """The longest waits come first, so that other cells fill them."""
    order = sorted(troubles, key=lambda name: (name != "hold", name != "pings"))
    cells = [Cell(client, trouble, column) for trouble in order for client in clients for column in columns]
    return [cell for cell in cells if cell.exists]


async def run(cell: Cell, cores: asyncio.Semaphore) -> Result:
    client, trouble, outcomes = CLIENTS[cell.client], TROUBLES[cell.trouble], _Outcomes()
    async with AsyncExitStack() as stack:
        core = await stack.enter_async_context(AsyncExitStack())
        await core.enter_async_context(cores)
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="compat-", ignore_cleanup_errors=True)))
        sandbox = Sandbox(folder)
        task = Task(trouble, client.call, sandbox.work)
        url = await stack.enter_async_context(serving(task.provider.handle))
        if cell.column in ("default", "all"):
            url = await stack.enter_async_context(_proxy(url, cell, outcomes))
        launch = client.launch(url)
        sandbox.furnish(launch.files)
        command, environment = launch.command, launch.environment
        if cell.column == "run":
            command = [sys.executable, "-m", "unbroken", "run", "--", *command]
            environment = base_urls(url) | environment

        async with sandbox.running(command, environment) as process:
            ended, waiting = asyncio.create_task(process.wait()), asyncio.create_task(task.waiting.wait())
            await asyncio.wait([ended, waiting], timeout=_LONGEST_RUN, return_when=asyncio.FIRST_COMPLETED)
            waiting.cancel()
            if task.waiting.is_set():
                await core.aclose()
                await asyncio.wait([ended], timeout=trouble.lasts + PATIENCE)
            verdict = task.judge(process.returncode, sandbox.stdout)

        recovered = outcomes.counts[Outcome.RECOVERED] > 0 or "unbroken: recovered 1 " in sandbox.stderr
        if not task.first_turns:
            raise RuntimeError(f"{cell} never asked the provider. It said:\n{sandbox.stderr[-2000:]}")
        return Result(verdict, recovered, sandbox.stdout[-1000:] + sandbox.stderr[-2000:])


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
        elif cell.must_pass and TROUBLES[cell.trouble].fault and not result.recovered:
            yield cell, "passed, but not because the proxy recovered it"
        elif direct and result.verdict.rank < direct.verdict.rank:
            yield cell, f"is worse than direct: {result.verdict}, against {direct.verdict}"
