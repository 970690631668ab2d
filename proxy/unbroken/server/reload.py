"""Applies a changed configuration without touching running requests."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from unbroken.config import Config, ConfigError
from unbroken.config.loader import require_token
from unbroken.server.proxy import Proxy
from unbroken.telemetry.logs import log
from unbroken.waiting import wait_at_most

LOOK_EVERY = 1.0
NEED_A_RESTART = ("listen", "admin_listen", "journal")


class Reloader:
    """Compares the files' content, which also notices a ConfigMap's swap of a symbolic link."""

    def __init__(self, proxy: Proxy, load: Callable[[], Config], first: Config) -> None:
        self._proxy = proxy
        self._refusal: str | None = None
        self._load = load
        self._first = first
        self._asked = asyncio.Event()
        self._tried = self._contents()

    def ask(self) -> None:
        self._asked.set()

    async def watch(self) -> None:
        seen = self._tried
        if seen and not await asyncio.to_thread(self._still_first):
            self.ask()  # a file changed while we were starting
        while True:
            await wait_at_most(LOOK_EVERY if self._proxy.config.sources else None, self._asked.wait())
            before, seen = seen, await asyncio.to_thread(self._contents)
            # A file that is still being written could be valid and incomplete, so wait until it rests.
            news = self._asked.is_set() or (seen != self._tried and seen == before)
            # What was refused may lack only a file that we do not watch yet, such as a key.
            if news or (self._refusal and seen == before):
                self._asked.clear()
                await self._reload(news)
                self._tried = seen

    def _still_first(self) -> bool:
        try:
            return self._load() == self._first
        except ConfigError:
            return False

    def _contents(self) -> list[bytes | None]:
        return [_content(Path(source)) for source in self._proxy.config.sources]

    async def _reload(self, news: bool) -> None:
        proxy = self._proxy
        try:
            wanted = await asyncio.to_thread(self._load)
            config = replace(wanted, **{key: getattr(proxy.config, key) for key in NEED_A_RESTART})
            require_token(config)
        except ConfigError as error:
            if news or str(error) != self._refusal:
                log.error("the new configuration was refused, and the old one stays: %s", error)
                proxy.services.metrics.reloads.labels("refused").inc()
            self._refusal = str(error)
            return
        self._refusal = None
        for key in NEED_A_RESTART:
            if getattr(wanted, key) != getattr(self._first, key):
                log.warning("%s changes only with a restart", key)
        proxy.configure(config)
        proxy.services.metrics.reloads.labels("applied").inc()
        log.info("configuration reloaded")


def _content(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None
