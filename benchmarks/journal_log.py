"""Times `unbroken log`, `show` and `stats` on a large journal, as whole commands, start-up included.

make journal-log [ARGS=REQUESTS]
"""

import asyncio
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import msgspec

from unbroken.config import JournalSettings
from unbroken.journal import open_store
from unbroken.journal.store import Batch
from unbroken.recovery.events import Usage
from unbroken.recovery.failures import Cause, Phase
from unbroken.telemetry.record import AttemptRecord, Outcome, Record, Stage

RUNS = 5
BATCH = 20_000
HOST = "api.anthropic.com"


def request(number, started):
    """One in a hundred was cut and recovered."""
    attempts = [AttemptRecord(HOST, 0.0, age=12.5, first_output=0.8, status=200, bytes=48_000)]
    if cut := number % 100 == 0:
        attempts.insert(
            0, AttemptRecord(HOST, 0.0, 60.0, cause=Cause.RESET, phase=Phase.THINKING, transient=True)
        )
    return Record(
        f"ub_{random.Random(number).randbytes(10).hex()}",
        started,
        "POST",
        route="anthropic",
        dialect="anthropic",
        model=f"model-{number % 7}",
        streaming=True,
        hold="tools",
        attempts=attempts,
        stages=[(0.0, Stage.WAITING), (0.8, Stage.THINKING), (6.1, Stage.ANSWERING)],
        outcome=Outcome.RECOVERED if cut else Outcome.OK,
        status=200,
        upstream=HOST,
        usage=Usage(12_000, 900),
        duration=12.5,
    )


async def fill(path, count):
    store, first = open_store(JournalSettings(path)), time.time() - count
    for start in range(0, count, BATCH):
        records = [request(n, first + n) for n in range(start, min(start + BATCH, count))]
        await store.write(Batch(msgspec.json.encode(records)))
    await store.close()


def seconds(*words):
    """By the clock, and of the processor: the two differ on a busy machine."""
    started, before = time.perf_counter(), sum(os.times()[2:4])
    subprocess.run([sys.executable, "-m", "unbroken", *words], check=True, capture_output=True)
    return time.perf_counter() - started, sum(os.times()[2:4]) - before


def main(count):
    commands = [
        "log",
        "log --outcome recovered --model model-3 --json",
        "log --outcome interrupted",  # this and the next two match nothing, so they read every request
        "log --cause idle",
        "log --until 2000-01-01",
        f"show {request(0, 0).id}",
        "stats",
    ]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "journal.sqlite3"
        asyncio.run(fill(path, count))
        print(f"{count:,} requests take {path.stat().st_size / 1e6:.0f} MB. Of {RUNS} runs:")
        for command in commands:
            clock, cpu = zip(
                *(seconds(*command.split(), "--journal", path) for _ in range(RUNS)), strict=True
            )
            print(
                f"median {median(clock):.2f} s, worst {max(clock):.2f} s, CPU {median(cpu):.2f} s: {command}"
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
