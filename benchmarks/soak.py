"""Many streams over all dialects, with random faults, slow and departing clients, and reloads."""

import asyncio
import json
import random
import re
import signal
import socket
import time
from collections import Counter
from contextlib import suppress

import aiohttp
import click

from benchmarks.contenders import Unbroken
from benchmarks.soak_provider import Case, provider
from compat.sandbox import leave_the_network
from tests.support.rig import collect
from unbroken.commands.options import run_loop
from unbroken.faults.scripts import APIS
from unbroken.faults.serving import serving

AT_ONCE = 100
CHECKPOINTS = 10
ALLOWED_GROWTH = 1.1
POOL_EMPTIES = 31  # seconds until aiohttp has closed its idle connections


class Soaked(Unbroken):
    def command(self, folder, port, upstream):
        # The shared budget is off because it makes one request's fate depend on the others'.
        retry = {"backoff": "10ms", "budget": False, "wait": "45s"}
        defaults = {
            "retry": retry,
            "timeouts": {"idle": "2s", "silence": "2s"},
            "breaker": {"cooldown": "50ms"},
        }
        (folder / "soak.yaml").write_text(json.dumps({"defaults": defaults, "routes": {"soak": upstream}}))
        return [self.program, "serve", "--listen", str(port), "--config", "soak.yaml"], {}


def narrow_socket(address):
    """On loopback the kernel takes megabytes at once, and a slow client would never hold the proxy up."""
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 14)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1400)
    return connection


def new_session(socket_factory=None):
    connector = aiohttp.TCPConnector(limit=0, socket_factory=socket_factory)
    return aiohttp.ClientSession(connector=connector, read_bufsize=1 << 14)


async def play(session, url, case):
    api = APIS[case.api]
    headers, body = case.request()
    patience = random.Random(case.number).uniform(0.001, 0.1) if case.manner == "leaves" else 120
    with suppress(TimeoutError):
        async with (
            asyncio.timeout(patience),
            session.post(f"{url}/soak{api.path}", json=body, headers=headers) as response,
        ):
            if case.manner == "slow":
                await asyncio.sleep(0.1)
            return case.judge(await collect(case.api, response)), response.headers["Unbroken-Request-Id"]
    return "left" if case.manner == "leaves" else "HUNG", None


async def at_rest(proxy, url):
    async with aiohttp.ClientSession() as session, session.get(f"{url}/metrics") as response:
        text = await response.text()
    names = ("unbroken_tasks", "unbroken_active_requests", "unbroken_held_bytes", "unbroken_request_bytes")
    gauges = {
        name.removeprefix("unbroken_"): float(re.search(rf"(?m)^{name} (.*)", text)[1]) for name in names
    }
    await asyncio.sleep(0.2)  # until that connection has closed
    return gauges | {"files": len(proxy.open_files()), "megabytes": round(proxy.megabytes(), 1)}


async def reload_often(proxy, verdicts):
    while True:
        await asyncio.sleep(1)
        proxy.child.send_signal(signal.SIGHUP)
        verdicts["reloads"] += 1


def faults_among(suspects, log):
    """The prediction holds only for scripted cuts. A wrong or doubled answer has no excuse."""
    yield from (line for line in log if '"level":"error"' in line)
    records = {
        r["id"]: r for r in (json.loads(line) for line in log if '"attempts"' in line) if r["id"] in suspects
    }
    for request, (case, verdict) in suspects.items():
        what, record = (
            f"case {case.number} ({case.api}, hold {case.rung or case.hold}): {verdict}",
            records.get(request),
        )
        if verdict in ("FROM ANOTHER ATTEMPT", "UNRECOVERED") and record and case.met_unscripted_cut(record):
            click.echo(f"{what.lower()}, after a cut that was not in its script")
        else:
            yield f"{what} {record and [record.get('reason'), *(a.get('cause') for a in record['attempts'])]}"


async def soak(streams):
    verdicts, suspects, memory = Counter(), {}, []

    async def work(numbers):
        for number in numbers:
            case = Case.numbered(number)
            verdict, request = await play(narrow if case.manner == "slow" else session, url, case)
            verdicts["recovered" if verdict == "whole" and len(case.acts) > 1 else verdict] += 1
            if verdict.isupper():
                suspects[request or number] = case, verdict

    async with serving(provider().handle) as upstream:
        with Soaked().started(upstream) as proxy:
            url = f"http://127.0.0.1:{proxy.port}"
            await asyncio.sleep(1)
            before = await at_rest(proxy, url)
            reloading = asyncio.create_task(reload_often(proxy, verdicts))
            async with new_session() as session, new_session(narrow_socket) as narrow:
                for part in range(CHECKPOINTS):
                    numbers = iter(range(streams * part // CHECKPOINTS, streams * (part + 1) // CHECKPOINTS))
                    await asyncio.gather(*(work(numbers) for _ in range(AT_ONCE)))
                    memory.append(round(proxy.megabytes(), 1))
                    click.echo(f"{memory[-1]} MB  {dict(verdicts)}")
            reloading.cancel()
            await asyncio.sleep(POOL_EMPTIES)
            after = await at_rest(proxy, url)
            if after["files"] > before["files"]:
                click.echo(f"open at the end: {sorted(proxy.open_files())}", err=True)
            faults = list(faults_among(suspects, proxy.log.read_text().splitlines()))

    click.echo(f"before {before}\nafter  {after}")
    faults += [f"{name} grew" for name in before if name != "megabytes" and after[name] > before[name]]
    if memory[-1] > memory[CHECKPOINTS // 2 - 1] * ALLOWED_GROWTH:
        faults.append("memory grew in the second half")
    return faults


@click.command()
@click.option("--streams", default=100_000, show_default=True)
def main(streams):
    """Soak the proxy. Fails on any wrong answer, or if memory, tasks or file descriptors do not end flat."""
    leave_the_network()
    began = time.monotonic()
    faults = run_loop(soak(streams))
    click.echo("\n".join([*faults[:40], f"{len(faults)} faults in {time.monotonic() - began:.0f} s"]))
    raise SystemExit(bool(faults))


if __name__ == "__main__":
    main()
