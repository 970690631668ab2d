"""Tries a base URL's host before the command is pointed away from it.

Behind a stand-in, a client can no longer accept a certificate that we reject, or show one of its own.
"""

import re
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from hashlib import sha256
from pathlib import Path

from yarl import URL

from unbroken import folders

_TIME_LIMIT = 2.0
_GOOD_FOR = 24 * 3600


def obstacles_at(
    origins: Iterable[URL], environ: Mapping[str, str], ca_file: str | None, needs_no_stand_in: bool = False
) -> dict[str, str]:
    """By origin. A host that is down gets the benefit of the doubt, unless interception protects as well."""
    untried = [origin for origin in origins if not _is_fresh(_mark(origin, environ, ca_file))]
    answers = _try(untried, environ, ca_file) if untried else {}
    if needs_no_stand_in:
        answers = dict.fromkeys(untried, "it did not answer") | answers
    for origin, obstacle in answers.items():
        if not obstacle:
            _leave(_mark(origin, environ, ca_file))
    return {str(origin): obstacle for origin, obstacle in answers.items() if obstacle}


def tell(origin: str, obstacle: str) -> None:
    print(f"unbroken: {URL(origin).host} is not protected: {obstacle}", file=sys.stderr)


def _try(origins: Iterable[URL], environ: Mapping[str, str], ca_file: str | None) -> dict[URL, str | None]:
    import asyncio
    import logging

    from unbroken.transport.obstacles import obstacle_at
    from unbroken.transport.tunnel import TunnelRefusedError
    from unbroken.upstreams.network import Network

    logging.getLogger("unbroken").setLevel(logging.ERROR)  # as in the proxy: the screen is the command's
    network = Network(environ)
    answers: dict[URL, str | None] = {}

    async def try_one(origin: URL) -> None:
        with suppress(OSError, ValueError):  # the second for a name that no host can have
            try:
                answers[origin] = await asyncio.wait_for(obstacle_at(network, origin, ca_file), _TIME_LIMIT)
            except TunnelRefusedError as refusal:  # the command may know a way round that proxy
                answers[origin] = str(refusal)

    with closing(asyncio.new_event_loop()) as loop:  # `asyncio.run` would wait for a look-up that hangs
        loop.run_until_complete(asyncio.gather(*(loop.create_task(try_one(each)) for each in origins)))
    return answers


def _mark(origin: URL, environ: Mapping[str, str], ca_file: str | None) -> Path:
    """An empty file, which says that a handshake with these certificates and proxies has passed."""
    network = sorted(item for item in environ.items() if re.search("(?i)CERT|CA_BUNDLE|_PROXY", item[0]))
    name = sha256(repr((origin, ca_file, network)).encode()).hexdigest()[:32]
    return folders.state() / "trusted" / name


def _is_fresh(mark: Path) -> bool:
    with suppress(OSError):
        return time.time() - mark.stat().st_mtime < _GOOD_FOR
    return False


def _leave(mark: Path) -> None:
    with suppress(OSError):
        for folder in (mark.parent.parent, mark.parent):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        mark.touch()
