"""Kills the proxy with SIGKILL at random moments, under keyed load, and checks the journal after each.

make journal-kill [ARGS=ROUNDS]
"""

import asyncio
import itertools
import json
import random
import re
import sqlite3
import sys
import tempfile
from collections import Counter
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp

from unbroken.config import JournalSettings
from unbroken.faults.provider import Act, Provider
from unbroken.faults.scripts import APIS, Reply
from unbroken.faults.serving import serving
from unbroken.journal import open_store
from unbroken.journal.store import Query

CLIENTS = 12
API = APIS["anthropic"]
TERMINAL = API.pieces(Reply(text="."))[-1].data


@dataclass
class Tally:
    replayed: int = 0
    """Responses that a client saw finish, and got again after the restart."""
    unfinished: int = 0
    """Responses that the kill cut, and that came whole when asked for again."""
    interrupted: int = 0
    faults: list[str] = field(default_factory=list)


@asynccontextmanager
async def proxy(upstream, journal):
    flags = "--listen", "127.0.0.1:0", "--upstream", upstream, "--journal", str(journal)
    child = await asyncio.create_subprocess_exec(
        sys.executable,
        "-m",
        "unbroken",
        "serve",
        *flags,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
    )
    try:
        yield re.search(r"http://[\d.:]+\d", (await child.stdout.readline()).decode()).group()
    finally:
        child.kill()
        await child.wait()


async def ask(session, url, key):
    """Like an SDK, it hangs up at the terminal event. Returns None if that never came."""
    body = b""
    with suppress(aiohttp.ClientError):
        async with session.post(
            url + API.path, json=API.request, headers={"Idempotency-Key": key}
        ) as response:
            async for data in response.content.iter_any():
                if (body := body + data).endswith(TERMINAL):
                    return body
    return None


async def run_rounds(rounds, folder):
    journal, tally, generations, numbers = folder / "journal.sqlite3", Tally(), Counter(), itertools.count()
    answers = {}

    def script(received):
        generations[received.headers["Idempotency-Key"]] += 1
        reply = Reply("Thinking it over.", "Word. " * random.randint(1, 40), id=str(next(numbers)))
        return Act(reply, pace=random.choice([0, 0.001, 0.005]))

    async def keep_asking(url, flowing):
        while answer := await ask(session, url, key := f"key-{next(numbers)}"):
            answers[key] = answer
            flowing.set()
        answers[key] = None

    async def ask_again(url, key, before):
        after = await ask(session, url, key)
        if after is None or (before and (after != before or generations[key] != 1)):
            tally.faults.append(f"{key} did not come back whole")
        elif before:
            tally.replayed += 1
        else:
            tally.unfinished += 1

    timeout = aiohttp.ClientTimeout(total=60)
    async with (
        serving(Provider(script, keep=False).handle) as upstream,
        aiohttp.ClientSession(timeout=timeout) as session,
    ):
        for number in range(rounds + 1):
            async with proxy(upstream, journal) as url:
                await asyncio.gather(*(ask_again(url, *answers.popitem()) for _ in range(len(answers))))
                if number == rounds:
                    break
                flowing = asyncio.Event()
                clients = asyncio.gather(*(keep_asking(url, flowing) for _ in range(CLIENTS)))
                await asyncio.wait_for(flowing.wait(), 60)
                await asyncio.sleep(random.uniform(0, 0.6))
            await clients
            await inspect(journal, tally)
    return tally


async def inspect(journal, tally):
    store = open_store(JournalSettings(journal), read_only=True)
    outcomes = Counter(record.outcome for _, record in await store.records(Query(limit=10**9)))
    await store.close()
    tally.interrupted = outcomes["interrupted"]
    if outcomes[None]:
        tally.faults.append(f"{outcomes[None]} requests of a dead process show as running")
    with closing(sqlite3.connect(f"{journal.as_uri()}?mode=ro", uri=True)) as db:
        if (verdict := db.execute("PRAGMA integrity_check").fetchone()[0]) != "ok":
            tally.faults.append(verdict)


if __name__ == "__main__":
    rounds = int(sys.argv[1]) if sys.argv[1:] else 100
    with tempfile.TemporaryDirectory() as temporary:
        result = asyncio.run(run_rounds(rounds, Path(temporary)))
    print(json.dumps({"rounds": rounds, **vars(result)}, indent=2))
    sys.exit(bool(result.faults))
