"""What an agent would meet on its way to the proxy. Nothing here reaches a provider."""

import re
import socket
import time
from collections.abc import Mapping
from contextlib import closing
from http.client import HTTPConnection, HTTPException

import msgspec
from yarl import URL

_PATIENCE = 5.0
START_TIME = 30.0


class _Journal(msgspec.Struct):
    trouble: str | None = None


class _Page(msgspec.Struct):
    version: str
    journal: _Journal


class Status(_Page):
    routes: set[str]


def is_taken(proxy: str) -> bool:
    url = URL(proxy)
    try:
        socket.create_connection((url.host, url.port or 80), _PATIENCE).close()
    except OSError:
        return False
    return True


def status_of(proxy: str) -> Status | None:
    """None unless unbroken answers there."""
    try:
        page = msgspec.json.decode(_get(proxy, "/_unbroken/status"), type=_Page)
        routes = re.findall(r'[{,]route="([^"]*)"', _get(proxy, "/metrics").decode())
    except (OSError, HTTPException, ValueError):
        return None
    return Status(page.version, page.journal, set(routes))


def comes_up(proxy: str, routes: set[str]) -> bool:
    deadline = time.monotonic() + START_TIME
    while not ((status := status_of(proxy)) and routes <= status.routes):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True


def diversion(environ: Mapping[str, str], proxy: str) -> str | None:
    """What to say if an agent with this environment would ask a company's proxy for ours."""
    host = URL(proxy).host
    # Some agents send plain HTTP to HTTPS_PROXY too, and they differ in which NO_PROXY they prefer.
    named = [name for name in environ if environ[name] and re.fullmatch(r"(?i)(https?|all)_proxy", name)]
    lists = [environ[name] for name in ("no_proxy", "NO_PROXY") if environ.get(name)] or [""]
    if not named or all(hosts == "*" or host in re.split(r"[\s,]+", hosts) for hosts in lists):
        return None
    return (
        f"{min(named)} is set and NO_PROXY does not list {host}, so agents would send their requests for "
        f"unbroken to that proxy. Add this to your shell's profile: "
        f'export NO_PROXY="{host},${{NO_PROXY:-$no_proxy}}"; export no_proxy="$NO_PROXY"'
    )


def _get(proxy: str, path: str) -> bytes:
    with closing(HTTPConnection(URL(proxy).raw_authority, timeout=_PATIENCE)) as connection:
        connection.request("GET", path)
        return connection.getresponse().read(1 << 24)
