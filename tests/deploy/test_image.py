"""The parts of the Dockerfile and the Compose example that can run without a container engine."""

import asyncio
import json
import re
import sys

import yaml
from yarl import URL

from tests.support.programs import ROOT
from unbroken.config import load, values

DOCKERFILE = (ROOT / "Dockerfile").read_text()
_, *HEALTH_CHECK = json.loads(re.search(r"^HEALTHCHECK .* CMD (.*)", DOCKERFILE, re.MULTILINE)[1])


async def test_the_health_check_tells_a_live_proxy_from_a_dead_one(launch, pausing):
    proxy = await launch("--upstream", pausing.url)

    async def check():
        variables = {"UNBROKEN_ADMIN_LISTEN": f"*:{URL(proxy.admin_url).port}"}
        return await (
            await asyncio.create_subprocess_exec(sys.executable, *HEALTH_CHECK, env=variables)
        ).wait()

    assert await check() == 0
    proxy.process.kill()
    await proxy.exit_code()
    assert await check() == 1


def test_compose_scrapes_the_images_port_and_outwaits_the_drain():
    folder = ROOT / "config" / "compose"
    service = yaml.safe_load((folder / "compose.yaml").read_text())["services"]["unbroken"]
    [job] = yaml.safe_load((folder / "prometheus.yaml").read_text())["scrape_configs"]
    port = re.search(r"UNBROKEN_ADMIN_LISTEN=\*:(\d+)", DOCKERFILE)[1]
    assert job["static_configs"] == [{"targets": [f"unbroken:{port}"]}]
    assert values.duration(service["stop_grace_period"]) > load(None).drain
