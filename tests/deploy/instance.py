"""`unbroken serve` as a process of its own, with the handles that an operator has on it."""

import asyncio
import json
import os
import re
from contextlib import asynccontextmanager, suppress

from prometheus_client.parser import text_string_to_metric_families
from yarl import URL

from tests.support.programs import UNBROKEN
from tests.support.rig import collect
from unbroken.faults.scripts import APIS

PATIENCE = 60  # far above any wait that a test means to happen, and far below the default drain


async def eventually(question):
    """Ask the async `question` until its answer is true, and return that."""
    async with asyncio.timeout(PATIENCE):
        while not (answer := await question()):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    return answer


async def ask(session, base_url, api="chat", headers=None, **fields):
    url = URL(base_url + APIS[api].path, encoded=True)
    async with session.post(url, json=APIS[api].request | fields, headers=headers) as response:
        return await collect(api, response)


class Instance:
    def __init__(self, process, url, admin_url, log_file, session):
        self.process = process
        self.url = url
        self.admin_url = admin_url
        self._log_file = log_file
        self._session = session

    @property
    def log(self):
        return self._log_file.read_text()

    @property
    def log_lines(self):
        return [json.loads(line) for line in self.log.splitlines()]

    async def ask(self, api="chat", headers=None, route="", **fields):
        return await ask(self._session, self.url + route, api, headers, **fields)

    async def probe(self, path):
        async with self._session.get(self.admin_url + path) as response:
            return response.status

    async def scrape(self):
        async with self._session.get(f"{self.admin_url}/metrics") as response:
            return await response.text()

    async def metric(self, name, **labels):
        families = text_string_to_metric_families(await self.scrape())
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    async def reaches(self, value, name, **labels):
        async def there():
            return await self.metric(name, **labels) == value

        await eventually(there)

    async def unready(self):
        async def draining():
            return await self.probe("/readyz") == 503

        await eventually(draining)

    async def stops_listening(self):
        async def refused():
            try:
                _, writer = await asyncio.open_connection("127.0.0.1", URL(self.url).port)
            except ConnectionError:
                return True
            return writer.close()

        await eventually(refused)

    async def exit_code(self):
        return await asyncio.wait_for(self.process.wait(), PATIENCE)


@asynccontextmanager
async def instance(flags, variables, log_file, session):
    ports = {"UNBROKEN_LISTEN": "127.0.0.1:0", "UNBROKEN_ADMIN_LISTEN": "127.0.0.1:0"}
    with log_file.open("w") as log:
        process = await asyncio.create_subprocess_exec(
            *UNBROKEN,
            "serve",
            *map(str, flags),
            env=os.environ | ports | variables,
            stdout=asyncio.subprocess.PIPE,
            stderr=log,
        )
    try:
        banner = ""
        while not (admin := re.search(r"Probes and metrics: (\S+)\n", banner)):
            line = await process.stdout.readline()
            assert line, f"the proxy did not start: {log_file.read_text()}"
            banner += line.decode()
        yield Instance(process, re.search(r"http://[\d.:]+\d", banner)[0], admin[1], log_file, session)
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
