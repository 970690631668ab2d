"""The proxy inside another Python program."""

import os
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from unbroken.background import BackgroundServer
from unbroken.config import Address, Config, ConfigError, Overrides, load, values
from unbroken.config.journal import store_place
from unbroken.server.running import running

T = TypeVar("T")


class Proxy(BackgroundServer):
    """What `serve` returns. Inside its block, `url` is its base URL, with no slash at the end."""


def serve(
    *,
    upstream: str | None = None,
    config: str | os.PathLike[str] | None = None,
    hold: str | Iterable[str] | None = None,
    wait: str | float | None = None,
    journal: str | os.PathLike[str] | bool | None = None,
) -> Proxy:
    """A proxy on a free loopback port, for the length of a `with` or `async with` block.

    The arguments mean what the flags of `unbroken serve` do. A mistake raises `ValueError`.
    """
    kinds = ",".join(hold) if isinstance(hold, Iterable) and not isinstance(hold, str) else hold
    overrides = Overrides(
        listen=Address(port=0),
        upstream=_read("upstream", upstream, values.url),
        hold=_read("hold", kinds, values.hold),
        wait=_read("wait", wait, values.duration),
        journal=_read("journal", journal, store_place),
    )
    try:
        settings = load(None if config is None else Path(config), overrides)
    except ConfigError as error:
        raise ValueError(str(error)) from None
    return Proxy(lambda: _serving(settings))


def _read(name: str, value: object, parse: Callable[[str], T]) -> T | None:
    try:
        return None if value is None else parse(str(value))
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


@asynccontextmanager
async def _serving(config: Config) -> AsyncIterator[str]:
    async with running(replace(config, admin_listen=None)) as server:
        yield server.url
