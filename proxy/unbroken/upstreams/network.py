"""How an upstream is reached: through which proxy, and trusting which certificates."""

import ipaddress
import os
import ssl
from collections.abc import Mapping
from contextlib import suppress
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

from yarl import URL

from unbroken.config.model import is_loopback

MACOS_CERTIFICATES = "/etc/ssl/cert.pem"


class ProxyError(Exception):
    """Its text names the variable, and never its value, which can hold a password."""


def proxy_for(url: URL, proxies: Mapping[str, str]) -> URL | None:
    """`proxies` maps `https`, `http`, `all` and `no` to their variables. aiohttp's way reads netrc too."""
    scope = url.scheme if url.scheme in proxies else "all"
    proxy = proxies.get(scope)
    host = url.host or ""
    if not proxy or (url.scheme == "http" and is_loopback(host)):
        return None
    if proxy_bypass_environment(f"{host}:{url.port}", proxies) or _in_networks(host, proxies.get("no", "")):
        return None
    with suppress(ValueError):
        parsed = URL(proxy.strip() if "://" in proxy else f"http://{proxy.strip()}")
        if parsed.scheme in ("http", "https") and parsed.host:
            return parsed
    raise ProxyError(
        f"{scope.upper()}_PROXY is not an HTTP proxy's URL, and unbroken speaks no SOCKS; set "
        f"{url.scheme.upper()}_PROXY to one like http://127.0.0.1:8080, or list {host} in NO_PROXY"
    )


def _in_networks(host: str, entries: str) -> bool:
    for entry in entries.split(","):
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return False


def missing_roots() -> str | None:
    """The system's certificates, for a Python that finds none itself, as python.org's builds for macOS do."""
    paths = ssl.get_default_verify_paths()
    chosen = paths.openssl_cafile_env in os.environ or paths.openssl_capath_env in os.environ
    found = chosen or paths.cafile or paths.capath
    return MACOS_CERTIFICATES if not found and os.path.isfile(MACOS_CERTIFICATES) else None


def trusting(ca_file: str) -> ssl.SSLContext:
    """The system's certificates, and those in `ca_file`."""
    context = ssl.create_default_context(cafile=missing_roots())
    context.load_verify_locations(ca_file)
    context.set_alpn_protocols(["http/1.1"])
    return context
