import os
import signal
import subprocess

import pytest
from playwright.async_api import async_playwright, expect

from tests.support.instances import launch, provide, session, stack  # noqa: F401
from tests.support.programs import free_port, process, program, wait_until_up
from tests.support.stores import brisk_pace, place, redis  # noqa: F401


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    """Starting it takes longer than most tests, so they share one."""
    port, profile = free_port(), tmp_path_factory.mktemp("chromium")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--no-first-run"]
    flags += ["--disable-background-networking", "--disable-component-update", "--no-proxy-server"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"]
    flags += [f"--remote-debugging-port={port}", f"--user-data-dir={profile}", "about:blank"]
    with process(program("chromium"), *flags, stderr=subprocess.DEVNULL, start_new_session=True) as browser:
        try:
            wait_until_up(f"http://127.0.0.1:{port}/json/version")
            yield f"http://127.0.0.1:{port}"
        finally:
            os.killpg(browser.pid, signal.SIGKILL)


@pytest.fixture
async def page(chromium):
    """The page may never throw, or try what its Content-Security-Policy forbids."""
    expect.set_options(timeout=30_000)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.connect_over_cdp(chromium)
        page, complaints = await browser.new_page(), []
        page.on("pageerror", complaints.append)
        page.on("console", lambda said: "Content Security Policy" in said.text and complaints.append(said))
        yield page
        await page.context.close()
        assert complaints == []
