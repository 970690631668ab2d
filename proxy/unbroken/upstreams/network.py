"""How an upstream is reached: through which proxy, and trusting which certificates."""

import ipaddress
import ssl
from collections.abc import Mapping
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

from yarl import URL

from unbroken.config.model import is_loopback


def proxy_for(url: URL, proxies: Mapping[str, str]) -> URL | None:
    """`proxies` maps `https`, `http` and `no` to their variables. aiohttp's own way reads netrc too."""
    proxy = proxies.get(url.scheme)
    host = url.host or ""
    if not proxy or (url.scheme == "http" and is_loopback(host)):
        return None
    if proxy_bypass_environment(f"{host}:{url.port}", proxies) or _in_networks(host, proxies.get("no", "")):
        return None
    return URL(proxy if "://" in proxy else f"http://{proxy}")


def _in_networks(host: str, entries: str) -> bool:
    for entry in entries.split(","):
        try:
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip(), strict=False):
                return True
        except ValueError:
            continue
    return False


def trusting(ca_file: str) -> ssl.SSLContext:
    """The system's certificates, and those in `ca_file`."""
    context = ssl.create_default_context()
    context.load_verify_locations(ca_file)
    context.set_alpn_protocols(["http/1.1"])
    return context
