"""Fixtures for tests that run the proxy as a process of its own."""

from contextlib import AsyncExitStack
from itertools import count

import aiohttp
import pytest

from tests.deploy.instance import instance
from tests.deploy.pausing import PausingProvider
from unbroken.faults.provider import Provider
from unbroken.faults.serving import serving


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
async def session(stack):
    """Each request has a connection of its own, so it meets the listener as it is now."""
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    return await stack.enter_async_context(aiohttp.ClientSession(connector=connector))


@pytest.fixture
def launch(stack, session, tmp_path):
    """Start an `Instance` with flags, and with keywords as its environment variables."""
    numbers = count()

    async def launch(*flags, **variables):
        log_file = tmp_path / f"proxy-{next(numbers)}.log"
        return await stack.enter_async_context(instance(flags, variables, log_file, session))

    return launch


@pytest.fixture
def provide(stack):
    """Start a provider that plays acts, or follows a `script`. Returns it and its URL."""

    async def provide(*acts, script=None):
        provider = Provider(script) if script else Provider.playing(*acts)
        return provider, await stack.enter_async_context(serving(provider.handle))

    return provide


@pytest.fixture
async def pausing(stack):
    provider = PausingProvider()
    provider.url = await stack.enter_async_context(serving(provider.handle))
    return provider
